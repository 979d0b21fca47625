"""What a check covers, counts and refuses."""

import dataclasses
import functools
import json
import shutil

import pytest
import torch

import opsmith
from opsmith._harness.check.locate import locate
from opsmith.spec import Built, Case, Spec, tensor
from opsmith.testing import assert_correct, each_kernel


def check(target, **options):
    return opsmith.check(target, **{"device": "cpu", "dtypes": ["float32"], **options})


def kinds(result):
    return [failure.kind for failure in result.failures]


def test_a_spec_narrows_what_is_claimed():
    matrices = Spec.like("matmul", accepts=lambda a, b, **_: a.dim() == b.dim() == 2, dtypes=["float32"])
    result = check(torch.mm, like=matrices, dtypes=["float32", "float16"], cases=["4x5x6", "2x4x5,5x6"])
    assert result.ok
    assert [(s.dtype, s.checked, s.declined) for s in result.summaries] == [
        ("float32", 1, 1),
        ("float16", 0, 2),
    ]
    assert result.summaries[0].decline_reasons == {"its spec doesn't accept the case": 1}


def test_a_spec_keeps_nan_from_one_kernel_on_some_cases():
    def spreads(x):
        return x + 0 * x.sum()

    def other(x):
        return spreads(x)

    cases = [Case(x=tensor(9)), Case(x=tensor(10))]
    spec = Spec(
        lambda x: x, cases, needs_finite=lambda kernel, case: kernel == "spreads" and case is cases[0]
    )
    assert [check(function, like=spec).summaries[0].failed for function in (spreads, other)] == [1, 2]


def test_checking_nothing_is_a_failure():
    def declines(a, b):
        raise opsmith.Unsupported("not today")

    def takes_only_empty_problems(a, b):
        return declines(a, b) if a.numel() and b.numel() else a @ b

    result = check(declines, like="matmul")
    assert kinds(result) == ["nothing-checked"] and "not today" in str(result)
    assert kinds(check(takes_only_empty_problems, like="matmul")) == ["nothing-checked"]
    assert kinds(check("matmul", dtypes=[])) == ["nothing-checked"]
    assert kinds(check("matmul", dtypes=["bool"])) == ["nothing-checked"]


def test_cases_that_zeros_would_pass_prove_nothing():
    negative = Spec(lambda x: x.relu(), [Case(x=tensor(100).filled("uniform", low=-2, high=-1))])
    result = check(torch.zeros_like, like=negative)
    assert kinds(result) == ["nothing-checked"] and "zeros would have passed" in str(result)


def test_configurations_take_turns_unless_all_are_asked_for(wrong):
    options = {"kernel": "wrong.in_one_configuration", "cases": ["x=0"]}
    (some,) = check(wrong / "on_cpu.cpp", **options).summaries
    (every,) = check(wrong / "on_cpu.cpp", **options, all_configs=True).summaries
    assert 1 < len(some.configs_checked) < len(every.configs_checked) == len(every.configs_offered) == 12
    assert check(wrong / "on_cpu.cpp", kernel="wrong.in_one_configuration:unroll=3").ok


def test_an_option_that_a_wrapper_cannot_pass_on_is_declined():
    cases = ["4x5x6", "4x5x6,out_dtype=float32"]
    result = check(lambda a, b, **options: torch.matmul(a, b, **options), like="matmul", cases=cases)
    assert result.ok and (result.summaries[0].checked, result.summaries[0].declined) == (1, 1)


def test_every_output_is_checked():
    spec = Spec(lambda x: x.max(1), [Case(x=tensor(9, 50))])
    assert check(lambda x: (x.amax(1), x.argmax(1)), like=spec).ok
    assert kinds(check(lambda x: (x.amax(1), x.argmin(1)), like=spec)) == ["wrong-values"]
    assert kinds(check(lambda x: x.amax(1), like=spec)) == ["wrong-shape"]


def test_an_argument_built_from_tensors():
    @dataclasses.dataclass
    class Diagonal:
        values: torch.Tensor

    spec = Spec(
        lambda d, x: d.values[:, None] * x, [Case(d=Built(Diagonal, values=tensor(9)), x=tensor(9, 9))]
    )
    assert check(lambda d, x: x * d.values.view(-1, 1), like=spec).ok
    assert kinds(check(lambda d, x: x * d.values, like=spec)) == ["wrong-values"]


def test_a_given_output_must_be_the_one_written():
    case = ["a=4x5,b=5x6,out=4x6:transposed"]
    assert check(torch.matmul, like="matmul", cases=case).ok
    assert kinds(check(lambda a, b, out: a @ b, like="matmul", cases=case)) == ["unwritten-output"]

    def fills_the_gaps(a, b, out):
        out.as_strided((4, 9), (9, 1)).zero_()
        return out.copy_(a @ b)

    result = check(fills_the_gaps, like="matmul", cases=["a=4x5,b=5x6,out=4x6:sliced"])
    assert "between the elements of out" in result.failures[0].message


def test_the_printed_call_reproduces_a_failure_of_a_lambda():
    spec = Spec(lambda x, by: x * by, [Case(x=tensor(300).offset(2), by=3)])
    function = lambda x, by: x * by + (len(x) > 16)  # noqa: E731
    (failure,) = check(function, like=spec).failures
    (again,) = eval(failure.reproduce, {"opsmith": opsmith, "function": function, "spec": spec}).failures
    assert failure.case == again.found_in == "x=17,by=3"


def test_a_result_is_plain_data():
    result = check(lambda a, b: a @ b / 0, like="matmul", cases=["40x8x50"])
    data = json.loads(json.dumps(dataclasses.asdict(result), allow_nan=False))
    assert not result and data["summaries"][0]["error_over_bound"] > 1


def test_pytorch_settings_are_held_and_restored(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    seen = set()

    def product(a, b):
        seen.add(matmul.fp32_precision)
        return a @ b

    assert check(product, like="matmul", cases=["4x4x4"]).ok
    assert seen == {"ieee"} and matmul.fp32_precision == "tf32"


@pytest.mark.parametrize(
    ("target", "options", "error", "words"),
    [
        (torch.matmul, {}, TypeError, "like="),
        ("matmul", {"kernel": "quantum"}, ValueError, "kernel is 'quantum'"),
        ("matmul", {"dtypes": "float32"}, TypeError, "must be a list"),
        ("matmul", {"dtypes": ["float33"]}, ValueError, "float33"),
        ("matmul", {"seed": -1}, ValueError, "seed is -1"),
        ("matmul", {"device": "tpu"}, ValueError, "device is 'tpu'"),
        ("matmul", {"cases": [(4, 4)]}, TypeError, "cases holds"),
        (lambda x: x, {"like": Spec(lambda y: y, [Case(x=tensor(1))])}, ValueError, "reference fails on x=1"),
    ],
)
def test_wrong_use(target, options, error, words):
    with pytest.raises(error, match=words):
        check(target, **options)


def test_a_missing_spec_is_named(wrong, tmp_path):
    shutil.copy(wrong / "twice.h", tmp_path)
    source = 'const opsmith::Operator op("unspecified", {opsmith::input("x")}, describe_twice);'
    (tmp_path / "lone.cpp").write_text(f'#include "twice.h"\n{source}\n')
    with pytest.raises(ValueError, match=r"has no spec: write .*lone\.py"):
        Spec.like(opsmith.load(tmp_path / "lone.cpp").unspecified)


def test_the_pytest_helpers(wrong):
    with pytest.raises(AssertionError, match=r"(?s)input-changed.*reproduce: opsmith check"):
        assert_correct(wrong / "on_cpu.cpp", kernel="wrong.works_in_its_input", device="cpu")
    tests = {test.id: test.values for test in each_kernel(wrong / "on_cpu.cpp").args[1]}
    target, kernel, device = tests["twice-right"]
    assert assert_correct(target, kernel=kernel, device=device).summaries[0].checked == 6


@pytest.mark.parametrize(
    ("shape", "index", "words"),
    [
        ((300, 4), (slice(256, None),), "last 44 rows, past the last whole 256-row tile"),
        ((4, 300), (..., slice(0, None, 32)), "first column of each 32-column tile"),
        ((4, 300), (..., slice(5, None, 16)), "column 5 of each 16-column tile"),
        ((5, 4, 4), (slice(3, None),), "last 2 batches"),
        ((40, 40), (slice(3, 9), 0), "rows 3 to 8, and first column"),
        ((40,), ([1, 7, 30],), "elements 1, 7, 30"),
        ((2, 5, 3, 3), (slice(None), 4), "last slice of dimension 1"),
        ((4, 4), (range(4), range(4)), "scattered"),
    ],
)
def test_wrong_elements_are_located(shape, index, words):
    mask = torch.zeros(shape, dtype=torch.bool)
    mask[index] = True
    assert locate(mask).partition(" (")[0] == words
