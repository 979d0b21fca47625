"""Solutions, definitions and workloads in the formats of FlashInfer-Bench and SOL-ExecBench."""

import json

import pytest
import torch
from safetensors.torch import save_file

import opsmith as ops
from opsmith._harness import foreign
from opsmith._jit.options import BuildOptions

REFERENCE = """
import torch

def make(axes, device):
    return {"x": torch.ones(axes["rows"], 16), "order": torch.arange(axes["rows"]), "scale": 3}

def run(x, order, scale):
    return x[order, : x.shape[1] // 2] * scale
"""
FILLS = """
from .width import HALF

def run(x, order, scale, out):
    out.copy_(x.as_strided((len(x), HALF), (2 * HALF, 1))[order] * scale)
"""


@pytest.fixture
def files():
    tensors = {"x": (["rows", "width"], "float32"), "order": (["rows"], "int64"), "scale": (None, "float32")}
    inputs = {
        "x": {"type": "random"},
        "order": {"type": "safetensors", "path": "./blob/order.safetensors", "tensor_key": "order"},
        "scale": {"type": "scalar", "value": 2},
    }
    return {
        "definition": {
            "name": "pick",
            "axes": {
                "rows": {"type": "var"},
                "width": {"type": "const", "value": 16},
                "half": {"type": "expr", "expression": "width // 2"},
            },
            "inputs": {name: {"shape": shape, "dtype": dtype} for name, (shape, dtype) in tensors.items()},
            "outputs": {"y": {"shape": ["rows", "half"], "dtype": "float32"}},
            "constraints": ["rows > 1", "order.max() < rows"],
            "custom_inputs_entrypoint": "make",
            "reference": REFERENCE,
        },
        "solution": {
            "name": "mine",
            "definition": "pick",
            "spec": {"language": "python", "entry_point": "code/main.py::run"},
            "sources": [
                {"path": "code/main.py", "content": FILLS},
                {"path": "code/width.py", "content": "HALF = 8"},
            ],
        },
        "workload": {"axes": {"rows": 5}, "inputs": inputs},
    }


def write(folder, files, names=("definition.json", "solution.json", "workload.jsonl")):
    (folder / "blob").mkdir()
    save_file({"order": torch.tensor([2, 0, 0, 1, 2])}, folder / "blob/order.safetensors")
    for name, content in zip(names, files.values(), strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content, sort_keys=True))
    return str(folder / names[1])


def test_a_solution_may_rely_on_what_its_definition_fixes(tmp_path, files, device):
    write(tmp_path, files)
    result = ops.check(str(tmp_path), device=device)
    assert result.ok and result.summaries[0].explored, str(result)
    assert "contiguous and aligned" in " ".join(result.untested)
    assert ops.bench(str(tmp_path), device=device, rounds=3, compile=False).ok


def test_a_wrong_solution_fails(tmp_path, files):
    files["solution"]["spec"]["destination_passing_style"] = False
    files["solution"]["sources"][0]["content"] = "def run(x, order, scale): return {'y': x[:, :8] * scale}"
    assert [each.kind for each in ops.check(write(tmp_path, files), device="cpu").failures] == [
        "wrong-values"
    ]


def test_the_layout_of_a_dataset(tmp_path, files):
    files["workload"] = {"definition": "pick", "solution": None, "workload": files["workload"]}
    names = "definitions/misc/pick.json", "solutions/me/misc/pick/mine.json", "workloads/misc/pick.jsonl"
    target = write(tmp_path, files, names)
    assert foreign.targets_in(tmp_path) == [target]
    assert ops.check(target, device="cpu", explore=False).ok


def test_the_files_can_be_named(tmp_path, files):
    target = write(tmp_path, files, ("a.json", "b.json", "c.jsonl"))
    with pytest.raises(FileNotFoundError, match="give --like"):
        ops.check(target)
    with pytest.raises(FileNotFoundError, match="give --examples"):
        ops.check(target, like=str(tmp_path / "a.json"))
    assert ops.check(
        target, like=str(tmp_path / "a.json"), examples=str(tmp_path / "c.jsonl"), explore=False
    ).ok


def test_custom_inputs_and_sources_beside_the_solution(tmp_path, files):
    files["workload"]["inputs"] = {name: {"type": "custom"} for name in ("x", "order", "scale")}
    files["solution"]["spec"] = {"languages": ["pytorch"], "entry_point": "kernel.py::run"}
    files["solution"]["sources"] = [{"path": "kernel.py"}]
    (tmp_path / "kernel.py").write_text("def run(x, order, scale, out): out += 3")  # It gets zeros.
    assert ops.check(write(tmp_path, files), device="cpu", explore=False).ok


TVM_FFI = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

using tvm::ffi::TensorView;

void pick(TensorView x, TensorView order, double scale, TensorView out) {
  for (int64_t i = 0; i < out.numel(); ++i) {
    const int64_t row = static_cast<int64_t*>(order.data_ptr())[i / 8];
    static_cast<float*>(out.data_ptr())[i] = static_cast<float*>(x.data_ptr())[row * 16 + i % 8] * scale;
  }
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, pick);
"""


def test_a_solution_in_cpp(tmp_path, files):
    files["solution"]["spec"] = {"language": "cpp", "entry_point": "pick.cc::run"}
    files["solution"]["sources"] = [{"path": "pick.cc", "content": TVM_FFI}]
    result = ops.check(write(tmp_path, files), device="cpu", explore=False)
    assert result.ok, str(result)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("solution sources 1 path", "../width.py", r"sources\[1\]\.path .* plain path inside"),
        ("solution sources 1 path", "/width.py", "plain path inside"),
        ("solution sources 1 path", "code", "clashes"),
        ("solution sources 0 content", None, r"sources\[0\]\.content is missing"),
        ("solution sources 0 content", "1 / 0", r"solution\.json/code/main\.py:1: ZeroDivisionError"),
        ("solution spec entry_point", "run", "must be FILE::FUNCTION"),
        ("solution spec entry_point", "main.py::run", "not one of the sources"),
        ("solution spec entry_point", "code/main.py::other", "defines no such function"),
        ("solution spec destination_passing_style", False, "must take x, order, scale, as"),
        ("solution spec destination_passing_style", "false", "must be true or false"),
        ("definition reference", "def other(): ...", "doesn't define the function `run`"),
        ("definition reference", "def run(", r"definition\.json: reference: SyntaxError"),
        ("definition axes half expression", "width / 3", "which is no size"),
        ("definition axes half expression", "len('ab')", "neither a known axis nor arithmetic"),
        ("definition inputs x shape", ["rows", "depth"], "'depth', which is not one of the axes"),
        ("definition inputs x dtype", "real", "inputs.x.dtype is 'real'"),
        ("workload axes", {}, r"workload\.jsonl:1: axes\.rows is missing"),
        ("workload axes rows", 6, r"is int64 \[5\], but the definition makes it int64 \[6\]"),
        ("workload axes width", 32, "the definition makes it 16"),
        ("workload inputs x type", "zeros", "must be one of random"),
        ("workload inputs scale", None, r"inputs\.scale is missing"),
        ("workload inputs order path", "absent.safetensors", "neither beside"),
        ("workload inputs order tensor_key", "other", "other can't be read"),
        ("workload definition", "another", "no workload for pick"),
    ],
)
def test_a_bad_field_is_named(tmp_path, files, place, value, message):
    *parents, last = (int(key) if key.isdigit() else key for key in place.split())
    holder = files
    for key in parents:
        holder = holder[key]
    holder[last] = value
    with pytest.raises(ValueError, match=message):
        foreign.find(write(tmp_path, files), None, None, "cpu", BuildOptions())


def test_other_json_is_told_apart(tmp_path, files):
    target = write(tmp_path, files)
    (record := tmp_path / "record.json").write_text('{"version": 1, "races": []}')
    (tmp_path / "solution.json").write_text(json.dumps(files["solution"])[:-9])
    assert foreign.is_solution(target) and not foreign.is_solution(record)
    for name, message in (
        ("solution", "valid JSON"),
        ("record", "no `spec`"),
        ("definition", "is a definition"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.check(str(tmp_path / f"{name}.json"))
