"""Each wrong kernel must be caught, and its fault given the right name."""

import pytest
import torch

import opsmith
from opsmith._spec.discovery import run_file

gpu = pytest.mark.gpu

PRODUCTS = [
    ("drops_the_tail_of_k", "bfloat16", "wrong-values"),
    ("loses_one_term_of_a_long_sum", "bfloat16", "inexact"),
    ("rounds_inputs_to_tf32", "float32", "low-precision"),
    ("accumulates_in_half", "float16", "low-precision"),
    ("truncates_its_output", "bfloat16", "low-precision"),
    ("flushes_small_results", "float32", "wrong-values"),
    ("splits_into_halves_without_scaling", "float32", "wrong-values"),
    ("spoils_the_last_row_of_each_tile", "float32", "wrong-values"),
    ("leaves_the_last_columns", "float32", "unwritten-output"),
    ("accumulates_into_empty", "float32", "uninitialized-read"),
    ("hides_nan", "float32", "special-values"),
    ("clamps_infinity", "float32", "special-values"),
    ("adds_a_dimension", "float32", "wrong-shape"),
    ("returns_float32", "bfloat16", "wrong-dtype"),
    ("assumes_contiguous", "float32", "wrong-values"),
    ("ignores_the_offset", "float32", "wrong-values"),
    ("fails_on_empty_sums", "float32", "wrong-values"),
    ("negates_its_input", "float32", "input-changed"),
    ("caches_by_address", "float32", "stale-state"),
    ("races", "float32", "nondeterministic"),
]


@pytest.fixture(scope="module")
def check_product(wrong):
    products = run_file(wrong / "products.py")

    def check(name, dtype="float32", device="cpu", **options):
        options |= {"device": device, "dtypes": [dtype], "explore": False}
        return opsmith.check(getattr(products, name), like="matmul", **options)

    return check


@pytest.mark.parametrize(("name", "dtype", "kind"), PRODUCTS)
def test_wrong_product(check_product, name, dtype, kind, device):
    result = check_product(name, dtype, device)
    assert not result.ok
    assert result.failures[0].kind == kind, str(result)


@pytest.mark.parametrize("seed", range(12))
def test_no_configuration_has_its_only_turn_on_an_empty_case(wrong, seed):
    assert not opsmith.check(
        wrong / "on_cpu.cpp", kernel="wrong.in_one_configuration", device="cpu", seed=seed
    )


@gpu
@pytest.mark.parametrize(
    ("name", "kind"), [("uses_the_default_stream", "wrong-stream"), ("replays_old_values", "graph-capture")]
)
def test_product_on_the_wrong_stream(check_product, name, kind):
    result = check_product(name, device="cuda", cases=["64x32x48"])
    assert [failure.kind for failure in result.failures] == [kind], str(result)


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("skips_the_tail", "unwritten-output", "last 3 elements, past the last whole 8-element tile"),
        ("adds_to_output", "uninitialized-read", "start as zeros"),
        ("trusts_workspace", "uninitialized-read", "start as zeros"),
        ("writes_past_the_end", "out-of-bounds-write", "5 elements past the end of its output"),
        ("writes_before_the_start", "out-of-bounds-write", "before the start of its output"),
        ("overruns_workspace", "out-of-bounds-write", "past the end of its workspace"),
        ("masks_by_multiplying", "out-of-bounds-read", "last element"),
        ("works_in_its_input", "input-changed", "its input x"),
        ("varies_in_the_last_bit", "nondeterministic", "differ in their bits"),
        ("throws", "error", "too many elements"),
        ("in_one_configuration", "wrong-values", "unroll=12"),
    ],
)
def test_wrong_cpu_kernel(wrong, name, kind, words):
    result = opsmith.check(wrong / "on_cpu.cpp", kernel=f"wrong.{name}", device="cpu")
    assert {failure.kind for failure in result.failures} == {kind}, str(result)
    assert words in str(result.failures[0])


@gpu
def test_wrong_gpu_kernels(wrong):
    module = opsmith.load(wrong / "on_gpu.cu")
    result = opsmith.check(module, kernel="wrong")
    assert {failure.kernel: failure.kind for failure in result.failures} == {
        "wrong.ignores_the_stream": "wrong-stream",
        "wrong.synchronises": "graph-capture",
        "wrong.writes_past_the_end": "out-of-bounds-write",
    }, str(result)
    # The capture that failed has left PyTorch in order.
    assert opsmith.check(module, kernel="right").ok
    torch.randn(4, device="cuda")
    torch.cuda.empty_cache()


def test_a_failure_is_located_and_shrunk(check_product):
    result = check_product("spoils_the_last_row_of_each_tile", cases=["300x40x50"])
    (failure,) = result.failures
    assert failure.where == "last row of each 128-row tile (100 of 15,000 elements)"
    assert (failure.found_in, failure.case) == ("a=300x40,b=40x50", "a=128x1,b=1x1")
    (summary,) = result.summaries
    assert sum(max(row) > 1 for row in summary.error_map) == 2


def test_shrinking_keeps_the_layout_that_matters(check_product):
    result = check_product("assumes_contiguous", cases=["a=30x40:sliced,b=40x50:transposed"])
    assert result.failures[0].case == "a=1x2,b=2x2:transposed"
