import codecs

import pytest
import torch

from opsmith._harness.targets import workloads_of
from opsmith._runtime.native import core
from opsmith._spec.discovery import run_file, spec_of
from opsmith._spec.parsing import parse_case
from opsmith.spec import Built, Case, SameAs, Spec, tensor


def parse(text, operator="matmul"):
    return parse_case(text, core.find_operator(operator), spec_of(operator))


@pytest.mark.parametrize(
    ("operand", "strides", "offset"),
    [
        (tensor(2, 3, 5), (15, 5, 1), 0),
        (tensor(2, 3, 5).transposed(), (15, 1, 3), 0),
        (tensor(2, 3, 4, 5).channels_last(), (60, 1, 15, 3), 0),
        (tensor(3, 5).sliced(2), (13, 2), 0),
        (tensor(3, 5).transposed().padded(8).offset(1), (1, 8), 1),
        (tensor(2, 3, 5).broadcast(-2), (5, 0, 1), 0),
        (tensor(3, 5).strided(2, 1), (2, 1), 0),
    ],
    ids=str,
)
def test_layouts(operand, strides, offset):
    x = Case(x=operand).arguments("float32")["x"]
    assert (x.shape, x.stride(), x.storage_offset()) == (operand.shape, strides, offset)


def test_arguments_follow_the_seed_and_the_description():
    indices = tensor(50, dtype="int64").filled("small_integers", low=3, high=4)
    case = Case(x=tensor(50), y=tensor(50), i=indices, out=SameAs("x"), scale=2)
    first, again, other = (case.arguments("bfloat16", seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first["x"], again["x"])
    assert not torch.equal(first["x"], other["x"]) and not torch.equal(first["x"], first["y"])
    assert (first["x"].dtype, first["i"].dtype) == (torch.bfloat16, torch.int64)
    assert set(first["i"].tolist()) == {3, 4}
    assert first["out"] is first["x"] and first["scale"] == 2


@pytest.mark.parametrize("operator", [op for op in core.operators() if not op.source], ids=lambda op: op.name)
def test_every_case_can_be_given_on_the_command_line(operator):
    for case in spec_of(operator).cases:
        if not any(isinstance(value, Built) for value in case.given.values()):
            again = parse(str(case), operator.name)
            assert sorted(str(again).split(",")) == sorted(str(case).split(","))
            assert all(again.given[name] == x for name, x in case._operands().items() if "nan" not in str(x))


@pytest.mark.parametrize(
    "text", ["4x8,8x2", "4x8x2", "4,8,2", "4,8@8,2", "[4, 8] @ [8, 2]", "b=8x2 a=4×8", "b=8x2,4x8"]
)
def test_ways_to_give_shapes(text):
    assert str(parse(text)) == "a=4x8,b=8x2"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no shape for a, b"),
        ("4x8", "give MxKxN"),
        ("4x8,8x2,2x2", "3 unnamed shapes"),
        ("4x8,8xq", "'8xq' isn't a list of sizes"),
        ("4x-8,8x2", "at least 0"),
        ("4x8:upside,8x2", "'upside' isn't a dtype"),
        ("4x8:transposed=3,8x2", "transposed"),
        ("4x8:broadcast=5,8x2", "dimension 5"),
        ("a=4x8,a=4x8", "a is given twice"),
        ("4x8,8x2,colour=3", "no parameter colour"),
    ],
)
def test_bad_shapes(text, words):
    with pytest.raises(ValueError, match=f"--shape is .*{words}"):
        parse(text)


def test_commands_get_one_dtype_for_each_case():
    workloads = workloads_of("linear", "cpu", ["4x8x2"], ["float16", torch.float32])
    assert [each.arguments("cpu")["x"].dtype for each in workloads] == [torch.float16, torch.float32]


def test_bad_specs():
    with pytest.raises(TypeError, match="must hold only Case"):
        Spec(abs, [{"x": tensor(1)}])
    with pytest.raises(ValueError, match="dtype is 'float33'"):
        Spec(abs, [], ["float33"])
    with pytest.raises(TypeError, match="describes one"):
        Case(x=torch.ones(1))


def test_spec_files_however_saved(tmp_path):
    path = tmp_path / "spec.py"
    path.write_bytes(codecs.BOM_UTF8 + "name = 'é'\r\n".encode())
    assert run_file(path).name == "é"
    path.write_text("name = 1\n", encoding="utf-16")
    with pytest.raises(ValueError, match="save it as UTF-8"):
        run_file(path)
    path.write_text("name = 1\nmissing\n")
    with pytest.raises(ValueError, match=r"spec\.py:2: NameError"):
        run_file(path)


def test_a_file_imports_its_neighbours(tmp_path):
    (tmp_path / "sizes.py").write_text("rows = 3\n")
    (tmp_path / "neighbouring_script.py").write_text("columns = 4\n")
    (tmp_path / "spec.py").write_text("from .sizes import rows\nfrom neighbouring_script import columns\n")
    module = run_file(tmp_path / "spec.py")
    assert (module.rows, module.columns) == (3, 4)
