import hashlib

import pytest
import torch

import opsmith as ops

DTYPES = [
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    *("int8", "uint8", "int32", "int64", "bool", "complex64", "complex128"),
]
DISTRIBUTIONS = ["uniform", "normal", "small_integers", "wide_exponents", "special_values", "constant"]


def draw(*args, count=100_000, **kwargs):
    return torch.from_dlpack(ops.generate([count], *args, **kwargs))


def digest(tensor):
    return hashlib.sha256(tensor.cpu().view(torch.uint8).numpy()).hexdigest()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_host_and_device_give_the_same_bits(dtype):
    for distribution in DISTRIBUTIONS:
        host, device = (draw(dtype, distribution, seed=5, device=where) for where in ("cpu", "cuda"))
        assert digest(host) == digest(device), distribution


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_seed_alone_decides(dtype):
    first, again, other = (digest(draw(dtype, seed=seed, count=999)) for seed in (1, 1, 2))
    assert first == again != other
    assert draw(dtype, "constant", value=1, count=3).tolist() == [1, 1, 1]


def test_strides_do_not_matter(device):
    strided = torch.empty(7, 10, device=device).T[::2]
    assert torch.equal(ops.fill(strided, seed=3), ops.fill(torch.empty(5, 7, device=device), seed=3))


def test_normal_values_follow_the_normal_distribution():
    values = draw("float64", mean=3, deviation=2).sort().values
    expected = torch.distributions.Normal(3, 2).cdf(values)
    assert (expected - torch.linspace(0, 1, len(values))).abs().max() < 0.006  # Kolmogorov's bound at 0.1%


def test_ranges():
    uniform = draw("float64", "uniform", low=-1, high=3)
    assert -1 <= uniform.min() < -0.99 and 2.99 < uniform.max() < 3
    assert draw("int8", "uniform", low=-2, high=2).unique().tolist() == [-2, -1, 0, 1]
    assert draw("float16", "small_integers").unique().tolist() == [-2, -1, 0, 1, 2]
    assert draw("uint8", "small_integers").unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2]
)
def test_extremes(dtype):
    limits = torch.finfo(dtype)
    wide = draw(dtype, "wide_exponents").double().abs()
    assert limits.tiny <= wide.min() < 2 * limits.tiny and limits.max / 2 < wide.max() <= limits.max
    special = draw(dtype, "special_values").double()
    assert special.isnan().any()
    for value in (torch.inf, -torch.inf, 0, limits.max, limits.tiny):
        assert (special == value).any()


def test_bad_parameters_are_named():
    with pytest.raises(ValueError, match="distribution is 'poisson'"):
        draw("float32", "poisson")
    with pytest.raises(TypeError, match="normal has no parameter 'low'"):
        draw("float32", low=0)
    with pytest.raises(ValueError, match="low is 2, which is above high, 1"):
        draw("float32", "uniform", low=2)
    with pytest.raises(TypeError, match="dtype int4"):
        draw("int4")
    with pytest.raises(MemoryError, match="no room"):
        draw("float32", count=2**58)
