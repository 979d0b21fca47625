"""Plain functions and modules, checked from a reference and example calls."""

import json
import shlex
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opsmith as ops
from opsmith._harness.check.resize import resized
from opsmith._spec.operand import operand_of
from opsmith.spec import Case, tensor


def check(function, like, *examples, **options):
    return ops.check(function, like=like, examples=list(examples), **options)


def passes(*given, **options):
    result = check(*given, **options)
    assert result.ok, str(result)
    return result


def kinds(*given, **options):
    return {failure.kind for failure in check(*given, **options).failures}


@pytest.fixture
def randn(device):
    return lambda *shape, **options: torch.randn(shape, device=device, **options)


def test_examples_may_be_tuples_dicts_or_one_tensor_and_are_left_alone(randn):
    x, copy = (x := randn(9, 33)), x.clone()
    result = passes(
        lambda a, eps=1: a.mul_(1).add(eps), lambda x, eps=1: x.mul_(1) + eps, x, (x, 2), {"x": x}
    )
    assert sum(summary.checked for summary in result.summaries) == 3
    assert torch.equal(x, copy)


def test_nested_arguments_and_results(randn):
    def reference(parts, options):
        return {"sum": parts[0] + parts[1] * options["by"], "none": None, "rows": [parts[0].amax(-1)]}

    def swapped(parts, options):
        return parts[0] * options["by"] + parts[1], parts[0].amax(-1)

    example = [randn(5, 8), randn(5, 8)], {"by": 0.5}
    passes(reference, reference, example, explore=False)
    assert kinds(swapped, reference, example) == {"wrong-values"}


def test_a_reference_that_casts_to_float32_still_gives_the_truth(randn):
    weight = randn(40, 40, dtype=torch.bfloat16)

    def reference(x):
        return (x.float() @ weight.float() + torch.ones(40, device=x.device)).to(x.dtype)

    assert not any("float64" in each for each in passes(reference, reference, randn(8, 40)).untested)


def test_a_reference_that_fails_in_float64_is_used_as_it_is(randn):
    def reference(x):
        assert x.dtype == torch.float32
        return x.tanh()

    assert any("float64" in each for each in passes(torch.tanh, reference, randn(8, 40)).untested)
    assert kinds(torch.sin, reference, randn(8, 40)) == {"wrong-values"}


def test_an_argument_stays_in_the_references_domain(randn):
    def careless(x, variance):
        return x * variance.abs().rsqrt()

    passes(careless, lambda x, variance: x / variance.sqrt(), (randn(7, 50), randn(50).abs() + 0.1))


def write(cache, rows, slots):
    cache[slots] = rows


@pytest.mark.parametrize(
    "slots",
    [
        torch.tensor([5, 0, 17]),
        tensor(3).unique_indices_into(20),
        tensor(3, dtype="int64").filled(lambda shape: torch.randperm(20)[: shape[0]]),
    ],
)
def test_a_cache_write(randn, device, slots):
    def too_much(cache, rows, slots):
        cache[(slots + 1) % len(cache)] = 0
        cache[slots] = rows

    example, options = (randn(20, 16), randn(3, 16), slots), {"device": device}
    passes(lambda cache, rows, slots: cache.index_copy_(0, slots, rows), write, example, **options)
    assert kinds(too_much, write, example, **options) == {"input-changed"}
    assert kinds(lambda cache, rows, slots: None, write, example, **options) == {"unwritten-output"}


def test_a_table_never_shrinks_below_its_indices_along_with_another_size():
    case = Case(positions=operand_of(torch.tensor([83, 71, 9, 40, 0])), table=tensor(100, 8))
    assert resized(case, {5: 1})
    assert resized(case, {5: 1, 100: 20}) is None


@pytest.mark.filterwarnings("ignore:var")
def test_a_norm_over_one_element_may_leave_a_rounding_in_its_gradient(randn):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            scale = (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
            ctx.save_for_backward(normed := (x - x.mean(-1, keepdim=True)) * scale, scale, weight)
            return normed * weight

        @staticmethod
        def backward(ctx, grad):
            normed, scale, weight = ctx.saved_tensors
            rounded = grad * weight
            fused = (grad.double() * weight - rounded.mean(-1, keepdim=True)).float()  # as an FMA gives it
            along = normed * (rounded * normed).mean(-1, keepdim=True)
            return (fused - along) * scale, (grad * normed).sum(0)

    def reference(x, weight):
        return (
            (x - x.mean(-1, keepdim=True)) * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt() * weight
        )

    passes(Norm.apply, reference, (randn(6, 32, requires_grad=True), randn(32, requires_grad=True)))


def test_a_reference_may_give_none_for_an_empty_case_in_one_precision(randn):
    def reference(x):
        return x * 2 if x.numel() or x.dtype == torch.float64 else None

    passes(lambda x: x * 2, reference, randn(6, 32))


def test_a_crash_on_a_derived_case_says_what_was_changed(tmp_path):
    (file := tmp_path / "kernel.py").write_text(
        "import os, torch\n"
        "def double(x): return x * 2 if x.is_contiguous() else os.abort()\n"
        "def reference(x): return x * 2\n"
        "examples = [torch.randn(6, 32)]\n"
    )
    command = [sys.executable, "-m", "opsmith", "check", f"{file}:double", "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    (failure,) = result["failures"]
    assert (
        failure["kind"] == "crash" and "it passes the given cases, and fails when x is" in failure["message"]
    )
    assert "no such case" not in str(result["untested"])


def test_a_generators_indices_stay_in_range(randn, device):
    def reference(table, slots):
        lengths.add(len(table))
        return table[slots]

    lengths = set()
    slots = tensor(3, dtype="int64").filled(lambda shape: torch.randint(20, shape))
    passes(lambda table, slots: table[slots], reference, (randn(20, 16), slots), device=device)
    assert min(lengths) == 20 < max(lengths)


@pytest.mark.parametrize("culprit", ["the call", "its backward"])
def test_an_input_that_is_reused_for_gradients_is_reported_as_changed(randn, culprit):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x, result = x.data, x * x
            ctx.slope = ctx.x.mul_(2) if culprit == "the call" and x.requires_grad else 2 * ctx.x
            return result

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.slope if culprit == "the call" else ctx.x.copy_(grad * ctx.slope)

    (failure,) = check(lambda x: Square.apply(x), lambda x: x * x, randn(8, 16), explore=False).failures
    assert failure.kind == "input-changed" and f"{culprit} changes x" in failure.message


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_filled_table_keeps_its_dtype_and_the_examples(randn, dtype):
    def scale(x, table):
        seen.add((x.dtype, table.dtype))
        return x * table

    seen, table = set(), randn(16).to(dtype)
    passes(
        scale, lambda x, table: x * table, (randn(8, 16).bfloat16(), tensor(16).filled(table)), explore=False
    )
    assert seen == {(torch.bfloat16, dtype)}


def test_a_function_may_fill_what_the_reference_returns(randn):
    def fills(out, x):
        torch.exp(x, out=out)

    def skips_a_row(out, x):
        out[1:] = x[1:].exp()

    example = torch.empty_like(x := randn(6, 10)), x
    passes(fills, lambda x: x.exp(), example)
    assert kinds(skips_a_row, lambda x: x.exp(), example) == {"unwritten-output"}


def test_a_function_must_not_mutate_more_than_the_reference(randn):
    assert kinds(lambda x: x.relu_(), lambda x: x.relu(), randn(6, 10)) == {"input-changed"}


def test_ties_may_fall_either_way(randn):
    def from_the_end(x):
        values, places = x.flip(-1).sort(descending=True, stable=True)
        return values[:, :4], x.shape[-1] - 1 - places[:, :4]

    def reference(x):
        return x.topk(4)

    def shifted(x):
        return x.topk(4).values, x.topk(4).indices.roll(1, -1)

    x = randn(30, 70, dtype=torch.bfloat16)
    passes(from_the_end, reference, x)
    assert kinds(shifted, reference, x) == {"wrong-values"}
    compare = {1: lambda got, expected, x: x.gather(-1, got) == x.gather(-1, expected)}
    passes(from_the_end, reference, x, compare=compare)
    assert kinds(shifted, reference, x, compare=compare) == {"wrong-values"}


def norm(x, weight):
    rstd = x.square().mean(-1, keepdim=True).add(1e-5).rsqrt()
    return x * rstd * weight, rstd


def fused_norm(fault=None):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            return norm(x, weight)

        @staticmethod
        def backward(context, grad, _of_rstd):
            x, weight = context.saved_tensors
            if fault == "layout":
                grad = grad.as_strided(grad.shape, (grad.shape[1], 1))
            rstd, scaled = norm(x, weight)[1], grad * weight
            of_x = rstd * (scaled - x * rstd.square() * (scaled * x).mean(-1, keepdim=True))
            rows = 300 if fault == "rows" else None
            return of_x, None if fault == "missing" else (grad * x * rstd)[:rows].sum(0)

    return Norm.apply


def test_gradients_at_the_given_size_and_an_output_without_one(randn):
    example = randn(400, 300), randn(300, requires_grad=True)
    result = passes(fused_norm(), norm, example, explore=False)
    assert result.summaries[0].gradients_checked == 1
    assert "the gradient through output 1: it has none" in result.untested
    for fault in ("rows", "missing"):
        assert kinds(fused_norm(fault), norm, example, explore=False) == {"wrong-gradient"}
    assert kinds(fused_norm("layout"), norm, (randn(9, 20), randn(20))) == {"wrong-gradient"}


class Norm(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.gain, self.fault = nn.Parameter(torch.ones(24)), fault

    def forward(self, x):
        gain = {"unused": self.gain * 0 + 1, "gradient": self.gain / 2 + self.gain.detach() / 2}
        return norm(x, gain.get(self.fault, self.gain))[0]


@pytest.mark.parametrize("reference", ["module", "closure", "by name"])
def test_a_modules_parameters_are_varied_and_their_gradients_checked(randn, device, reference):
    for fault, wanted in ((None, set()), ("unused", {"wrong-values"}), ("gradient", {"wrong-gradient"})):
        module = Norm(fault).to(device)
        like = {
            "module": nn.RMSNorm(24, 1e-5).to(device),
            "closure": lambda x, module=module: F.rms_norm(x, (24,), module.gain, 1e-5),
            "by name": lambda x, gain: F.rms_norm(x, (24,), gain, 1e-5),
        }[reference]
        assert kinds(module, like, randn(10, 24)) == wanted
        assert torch.equal(module.gain, torch.ones(24, device=device))


def test_a_module_that_updates_its_buffers(randn, device):
    ours, theirs, lazy = (nn.BatchNorm1d(6, momentum=each).to(device) for each in (0.1, 0.1, 0.2))
    passes(ours, theirs, randn(40, 6))
    assert kinds(lazy, theirs, randn(40, 6)) == {"wrong-values"}


@pytest.mark.parametrize(
    ("function", "like", "examples", "message"),
    [
        (
            torch.add,
            lambda x, y: x + y,
            (torch.ones(3), torch.ones(3)),
            r"examples\[0\] doesn't fit the ref.*tuple",
        ),
        (lambda x: x, lambda x, y: x + y, [(torch.ones(3),) * 2], "doesn't fit the function's parameters"),
        (
            torch.add,
            lambda x, y: x @ y,
            [(torch.ones(3), torch.ones(4))],
            r"reference fails on examples\[0\]",
        ),
        (torch.relu, lambda x: None, [torch.ones(3)], "returns no tensor and changes no argument"),
        (torch.relu, nn.Dropout(), [torch.ones(99)], "two calls of the reference differ"),
        (torch.relu, torch.relu, None, "needs examples"),
        (torch.relu, torch.relu, [torch.ones(3).numpy()], "must be a PyTorch tensor"),
        (torch.matmul, "matmul", [(torch.ones(3, 3),) * 2], "examples go with a plain reference"),
    ],
)
def test_bad_input_gets_one_message(function, like, examples, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.check(function, like=like, examples=examples)


KERNELS = """
import torch

def reference(x, by=2.0):
    return x.softmax(-1) * by

def right(x, by=2.0):
    return x.log_softmax(-1).exp() * by

def packed_only(x, by=2.0):
    return reference(x.as_strided(x.shape, (x.shape[1], 1)), by)

examples = [(torch.randn(8, 64), 3.0)]
"""


def cli(*arguments):
    return subprocess.run([sys.executable, "-m", "opsmith", *arguments], capture_output=True, check=False)


def test_a_file_gives_its_own_reference_and_examples(tmp_path):
    (file := tmp_path / "kernels.py").write_text(KERNELS)
    assert cli("check", f"{file}:right", "--device", "cpu").returncode == 0
    assert cli("bench", f"{file}:right", "--device", "cpu", "--rounds", "3").returncode == 0
    failed = cli("check", f"{file}:packed_only", "--device", "cpu", "--json")
    command = shlex.split(json.loads(failed.stdout)["failures"][0]["reproduce"])
    assert cli(*command[1:], "--no-explore").returncode == 1


def test_shapes_can_stand_for_examples(device):
    result = ops.check(torch.relu, like=lambda x: x.clamp_min(0), cases=["4x9"], device=device, explore=False)
    assert result.ok and result.summaries[0].checked == 1


KERNELBENCH = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x):
        return self.layer(x).relu()

def get_inputs():
    return [torch.rand(6, 16)]

def get_init_inputs():
    return [16]
"""
ANSWER = """
import torch

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fused = torch.nn.Linear(width, width)

    def forward(self, x):
        return torch.addmm(self.fused.bias, x, self.fused.weight.T).%s()
"""


def test_a_kernelbench_answer(tmp_path, device):
    problem, apart, together = (tmp_path / f"{name}.py" for name in ("problem", "apart", "together"))
    problem.write_text(KERNELBENCH)
    apart.write_text(ANSWER % "relu")
    together.write_text(KERNELBENCH + ANSWER % "abs")
    assert ops.check(str(apart), like=str(problem), device=device).ok
    assert not ops.check(str(together), device=device).ok
    assert ops.bench(str(apart), like=str(problem), device=device, rounds=3, compile=False).ok
    with pytest.raises(ValueError, match="it lacks Model, get_inputs"):
        ops.check(str(apart))


def test_a_lower_precision_can_be_allowed_in_bench_too():
    def rounded(a, b):
        return a.half().float() @ b.half().float()

    given = {"like": lambda a, b: a @ b, "examples": [(torch.randn(40, 64), torch.randn(64, 48))]}
    assert not ops.bench(rounded, **given, rounds=3).ok
    assert ops.bench(rounded, **given, rounds=3, precision="tf32").ok
