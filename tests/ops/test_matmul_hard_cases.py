"""Kinds of fault that other libraries have shipped, tried on every kernel that accepts the problem."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opsmith
from opsmith._runtime.operators import operator_of

gpu = pytest.mark.gpu
floats = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
MOST_CONFIGS = 12  # of one kernel; vendor libraries offer scores


@pytest.fixture(params=["ones", "integers"])
def make(request, device):
    """Makes operands whose products are exact."""
    seeds = iter(range(1000))

    def make(*shape, dtype, offset=0):
        tensor = torch.ones(torch.Size(shape).numel() + offset, dtype=dtype, device=device)[offset:]
        if request.param == "integers":
            opsmith.fill(tensor, "small_integers", seed=next(seeds))
        return tensor.view(shape)

    return make


def accepting(operator, *args, most=MOST_CONFIGS, **kwargs):
    """A value of `kernel=` for each configuration that can be planned."""
    op, found = operator_of(operator), {}
    loaded = {kernel.name for kernel in op.kernels() if kernel.source}
    for config, _ in op.candidates(*args, **kwargs)["candidates"]:
        name = config.partition(":")[0]
        if name not in loaded and len(found.setdefault(name, [])) < most:
            with contextlib.suppress(opsmith.Unsupported):
                op.decide(*args, **kwargs, kernel=config)
                found[name].append(config)
    configs = [config for configs in found.values() for config in configs]
    assert configs, "no kernel accepts the problem"
    return configs


def assert_all_give(expected, operator, *args, tolerance=0.0, **kwargs):
    wrong = {}
    for kernel in accepting(operator, *args, **kwargs):
        result = operator(*args, **kwargs, kernel=kernel)
        assert result.shape == expected.shape
        if not ((result - expected.to(result.dtype)).abs() <= tolerance).all():
            wrong[kernel] = result.flatten()[-1].item()
        result.fill_(float("nan"))  # the next kernel may be given this memory
    assert not wrong, (
        f"{operator.__name__}: the last element should be {expected.flatten()[-1].item()}: {wrong}"
    )


def exact(a, b):
    wide = torch.complex128 if a.is_complex() else torch.float64
    return a.to(wide) @ b.to(wide)


@floats
def test_beta_of_zero_ignores_nan(make, dtype):
    a, b = make(136, 64, dtype=dtype), make(64, 72, dtype=dtype)
    c = torch.full((136, 72), float("nan"), dtype=dtype, device=a.device)
    assert_all_give(exact(a, b), opsmith.addmm, c, a, b, beta=0)
    assert_all_give(exact(a, b), opsmith.addmm, c, a, b, beta=0, out=c)


@floats
@pytest.mark.parametrize(("m", "n"), [(2, 3), (64, 64)])
def test_an_empty_sum(make, dtype, m, n):
    a, b, c = make(3, m, 0, dtype=dtype), make(3, 0, n, dtype=dtype), make(3, m, n, dtype=dtype)
    assert_all_give(torch.zeros_like(c), opsmith.matmul, a, b, out=torch.full_like(c, float("nan")))
    assert_all_give(2 * c, opsmith.addmm, c, a, b, beta=2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_batch_past_the_grid_limit(make, dtype):
    a, b = make(65_536, 16, 8, dtype=dtype), make(65_536, 8, 16, dtype=dtype)
    assert_all_give(a.float() @ b.float(), opsmith.matmul, a, b)


@gpu
@pytest.mark.parametrize("k", [1, 8])
def test_an_output_past_two_to_the_31(k):
    if torch.cuda.mem_get_info()[0] < 8 * 2**30:
        pytest.skip("needs 8 GiB of free GPU memory")
    a = torch.ones(8209, 512, k, dtype=torch.float16, device="cuda")
    b = torch.ones(8209, k, 512, dtype=torch.float16, device="cuda")
    a[-1] = 2
    out = a.new_empty(8209, 512, 512)
    for kernel in accepting("matmul", a, b, out=out, most=2):
        opsmith.matmul(a, b, out=out.zero_(), kernel=kernel)
        assert [float(x) for x in (*out[:-1].aminmax(), *out[-1].aminmax())] == [k, k, 2 * k, 2 * k], kernel


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_a_vanishing_gate_meets_infinity_as_in_pytorch(activation, device):
    x, gate, up = (torch.zeros(rows, 16, dtype=torch.bfloat16, device=device) for rows in (72, 8, 8))
    x[:, 0], gate[:4, 0], gate[4:, 0], up[:, 0] = 1, -4.5, -9, torch.inf
    for kernel in accepting("gated_linear", x, gate, up, activation=activation):
        result = opsmith.gated_linear(x, gate, up, activation=activation, kernel=kernel)
        assert result[:, :4].isneginf().all() and result[:, 4:].isnan().all(), kernel


@gpu
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("cute.ampere", torch.bfloat16), ("cublaslt", torch.int8)],
    ids=str,
)
def test_a_kernel_that_reads_whole_chunks_never_meets_a_ragged_end(kernel, dtype):
    a, b = (torch.ones(16, 32, dtype=dtype, device="cuda")[:, :20] for _ in range(2))
    notes = opsmith.explain(opsmith.matmul, a, b.T, kernel=kernel).plan.notes
    assert sum(note.startswith("copies") for note in notes) == 2
    assert (opsmith.matmul(a, b.T, kernel=kernel) == 20).all()


def test_offsets_past_two_to_the_31(make, device):
    """The host never touches most of this memory, so it needn't have it."""
    a, b = make(3, 64, 32, dtype=torch.float16), make(3, 32, 64, dtype=torch.float16)
    far = torch.empty_strided((3, 64, 64), (2**30, 64, 1), dtype=torch.float16, device=device)
    assert_all_give(exact(a, b), opsmith.matmul, a, b, out=far)
    far[..., :32] = a
    assert_all_give(exact(a, b), opsmith.matmul, far[..., :32], b)


@floats
@pytest.mark.parametrize("shifted", ["x", "weight", "bias"])
def test_an_operand_one_element_into_its_storage(make, dtype, shifted):
    shapes = {"x": (128, 64), "weight": (72, 64), "bias": (72,)}
    x, weight, bias = (
        make(*shape, dtype=dtype, offset=int(name == shifted)) for name, shape in shapes.items()
    )
    assert_all_give(exact(x, weight.t()) + bias, opsmith.linear, x, weight, bias)


@floats
@pytest.mark.parametrize("stride", [0, 1, 3, 1000])
def test_a_dimension_of_size_one_with_any_stride(make, dtype, stride):
    row, b = make(77, dtype=dtype).as_strided((1, 77), (stride, 1)), make(77, 8, dtype=dtype)
    assert_all_give(exact(row, b), opsmith.matmul, row, b)
    assert_all_give(exact(b.t(), row.t()), opsmith.matmul, b.t(), row.t())


@pytest.mark.parametrize("overlapping", ["a", "b", "part of a", "itself", "itself by rows"])
def test_an_overlapping_output_is_refused(make, overlapping):
    storage = make(3, 64, 64, dtype=torch.float16)
    a, b, free = storage
    out = {
        "a": a,
        "b": b,
        "part of a": storage.view(-1, 64)[8:72],
        "itself": free[:1].expand(64, 64),
        "itself by rows": free.as_strided((64, 64), (32, 1)),
    }[overlapping]
    before = storage.clone()
    for kernel in (None, *accepting("matmul", a, b, most=1)):
        with pytest.raises(ValueError, match="overlap"):
            opsmith.matmul(a, b, out=out, kernel=kernel)
    assert torch.equal(storage, before)


@floats
@pytest.mark.parametrize("rows", [1, 128])
@pytest.mark.parametrize(("activation", "value"), [("gelu", -0.0040497), ("gelu_tanh", -0.0036374)])
def test_the_two_gelus_differ(device, dtype, rows, activation, value):
    x = torch.zeros(rows, 64, dtype=dtype, device=device)
    x[:, :3] = -1
    ones = torch.ones(64, 64, dtype=dtype, device=device)
    expected = torch.full((rows, 64), value, device=device)
    options = {"activation": activation, "tolerance": 1e-6 if dtype == torch.float32 else 4e-5}
    assert_all_give(expected, opsmith.linear, x, ones, **options)
    assert_all_give(expected, opsmith.linear, x, ones, torch.zeros_like(ones[0]), **options)
    up = torch.zeros_like(ones)
    up[:, 0] = -1
    assert_all_give(expected, opsmith.gated_linear, x, ones, up, **options)


def test_lazy_negative_and_conjugate_bits(make):
    a, b = make(24, 16, dtype=torch.complex64) * (1 + 2j), make(16, 8, dtype=torch.complex64) * (2 - 1j)
    assert_all_give(exact(a.conj(), b), opsmith.matmul, a.conj(), b)
    assert_all_give(exact(b.mH, a.mH), opsmith.matmul, b.mH, a.mH)
    negated = a.conj().imag
    assert negated.is_neg()
    assert_all_give(-exact(a.imag, b.real), opsmith.matmul, negated, b.real)


@gpu
@pytest.mark.parametrize(("m", "k", "n"), [(16, 8192, 512), (128, 16384, 128)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_two_streams_splitting_k_at_once(dtype, m, k, n):
    def operand(rows, seed):
        empty = torch.empty(rows, k, dtype=dtype, device="cuda")
        return opsmith.fill(empty, "small_integers", seed=seed, low=-1, high=1)

    pairs = [(operand(m, seed), operand(n, seed + 2).t()) for seed in range(2)]
    answers = [exact(a, b).to(dtype) for a, b in pairs]
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    for kernel in accepting("matmul", *pairs[0]):
        torch.cuda.synchronize()
        results = []
        for stream, (a, b) in zip(streams, pairs, strict=True):
            with torch.cuda.stream(stream):
                opsmith.matmul(a, b, kernel=kernel)
                torch.cuda._sleep(2_000_000)  # so that both queues are full when they start
                results.append([opsmith.matmul(a, b, kernel=kernel) for _ in range(8)])
        torch.cuda.synchronize()
        for outputs, answer in zip(results, answers, strict=True):
            assert all(torch.equal(output, answer) for output in outputs), kernel


@floats
@pytest.mark.parametrize(("batch", "m", "k"), [(1, 136, 64), (1, 2, 64), (1, 67, 33), (40, 8, 8)])
def test_first_work_on_a_new_thread(device, dtype, batch, m, k):
    a = torch.ones(batch, m, k, dtype=dtype, device=device)
    b = torch.ones(batch, 8, k, dtype=dtype, device=device).mT
    out = a.new_empty(batch, m, 8)
    candidates = operator_of("matmul").candidates(a, b, out=out)["candidates"]
    ran = 0
    for kernel in {config.partition(":")[0] for config, _ in candidates}:
        for _ in ("with no plan yet", "with the plan cached"):
            out.zero_()
            with ThreadPoolExecutor(1) as thread, contextlib.suppress(opsmith.Unsupported):
                thread.submit(opsmith.matmul, a, b, out=out, kernel=kernel).result()
                assert (out == k).all(), kernel
                ran += 1
    assert ran
