from pathlib import Path

import pytest
import torch

import opsmith
from opsmith._harness import workload_file
from opsmith._runtime.native import core

PROJECT = Path(__file__).parents[3] / "benchmarks" / "workloads.toml"
BY_HAND = """version = 1
[[groups.my.layers]]
name = "µ <b>"
operator = "linear"
dtype = "float16"
tensors.x = { shape = [3, 8], strides = [16, 2], offset = 1 }
tensors.weight = { shape = [5, 8], transposed = true }
tensors.residual = [3, 5]
tensors.out = "residual"
options.activation = "relu"
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "w.toml").write_bytes(text.encode(encoding))
    return workload_file.read(tmp_path / "w.toml")


def test_an_entry_gives_the_call_that_it_describes(tmp_path):
    (entry,) = read(tmp_path, BY_HAND)
    given = entry.arguments("cpu")
    assert (given["x"].stride(), given["x"].data_ptr() % 16, given["x"].dtype) == ((16, 2), 2, torch.float16)
    assert given["weight"].stride() == (1, 5)
    assert given["out"] is given["residual"]
    assert "in place" in core.find_operator("linear").candidates(**given)["problem"]
    assert torch.equal(entry.arguments("cpu")["x"], given["x"])
    assert not torch.equal(entry.arguments("cpu", seed=1)["x"], given["x"])


def test_an_unnamed_entry_keeps_the_name_that_records_know_it_by(tmp_path):
    (entry,) = read(tmp_path, BY_HAND.replace('name = "µ <b>"', ""))
    assert entry.name == "linear x=3x8:16,2+1 weight=5x8T residual=3x5 out=residual activation=relu float16"


def test_ends_and_constants_fill_their_tensors(tmp_path):
    text = BY_HAND.replace("offset = 1", "constant = 0.5")
    text += 'tensors.bias = { shape = [5], dtype = "int32", ends = 1000 }'
    given = read(tmp_path, text)[0].arguments("cpu")
    sizes = given["bias"].diff(prepend=torch.zeros(1))
    assert given["x"].unique().tolist() == [0.5]
    assert (sizes.sum(), len(sizes.unique()) > 1) == (1000, True)
    assert 60 < sizes.min() <= sizes.max() < 400


def test_an_entry_may_time_the_backward_pass_too(tmp_path):
    read(tmp_path, BY_HAND.replace('tensors.out = "residual"', "backward = true"))
    (race,) = opsmith.bench(str(tmp_path / "w.toml"), rounds=3, tune=False, compile=False).races
    assert race.name.endswith("with backward")


def test_every_kind_of_option_is_read(tmp_path):
    options = "options = { alpha = { real = 1, imag = 2 }, top = inf, causal = false, stride = [2, 1] }"
    text = BY_HAND.replace('options.activation = "relu"', f"{options}\ndeterministic = true")
    (entry,) = read(tmp_path, text)
    assert list(entry.case.given.values())[-4:] == [1 + 2j, float("inf"), False, (2, 1)]
    assert entry.deterministic


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_saved_on_windows_load(tmp_path, encoding):
    assert repr(read(tmp_path, BY_HAND.replace("\n", "\r\n"), encoding)) == repr(read(tmp_path, BY_HAND))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "", "has no version"),
        ("version = 1", "version = 2", "version is 2"),
        ("[[groups.my.layers]]", "[groups.my]", "must be a list of entries"),
        ("transposed", "transpose", "entry 1 of group 'my.layers': tensor weight: .*unknown key 'transpose'"),
        ("float16", "float17", "float17"),
        ("[3, 5]", "[3, 5.5]", "list of integers"),
        ("[3, 5]", "[3, -5]", "negative"),
        ("[3, 5]", "[3, 5", "w.toml: .*line"),
        ("[16, 2]", "[16]", "needs 2 of them"),
        ("offset = 1", "transposed = true", "only one of"),
        ("offset = 1", "ends = 9", "ends is 9, but .* in a vector"),
        ("offset = 1", 'constant = "1"', "must be a number"),
        ('"residual"', '"nothing"', "neither a shape nor"),
        ("options.activation", "options.x", "both a tensor and an option"),
    ],
)
def test_mistakes_are_named(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, BY_HAND.replace(old, new))


def test_groups_are_selected_by_name_prefix_or_glob():
    groups = {each.group for each in workload_file.read(PROJECT, ["fused", "*.fp8"])}
    assert groups == {"matmul.fp8", "grouped.fp8", "fused.epilogue"}
    with pytest.raises(ValueError, match="no group matches 'mat'"):
        workload_file.read(PROJECT, ["mat"])
