"""The true value of one output, and how far from it each element may be."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from opsmith._check.arithmetic import Summation, unit_roundoff
from opsmith.spec import ErrorScale

_EXACT = 1e-300  # a bound that admits no error, and can still be divided by
_FEWEST_FOR_STATISTICS = 100
_SPLIT_ROUNDINGS = 4  # what splitting float32 operands costs, even where the sum is short


def widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.nan_to_num(0, 0, 0)


def _rms(magnitudes: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(magnitudes)
    return norm / math.sqrt(magnitudes.numel())


@dataclass(frozen=True)
class Overall:
    """Root-mean-square errors, which show a loss of precision that every single bound would allow."""

    of_torch: float
    limit: float
    #: For float32 on tensor cores, which counts as the highest precision only within twice PyTorch's error.
    limit_if_split: float


@dataclass
class Expected:
    dtype: torch.dtype
    truth: torch.Tensor
    bound: torch.Tensor | None = None  #: None for an output of integers
    special: torch.Tensor | None = None  #: where the truth is NaN or infinite
    excused: torch.Tensor | None = None  #: where being finite depends on the order of operations
    overall: Overall | None = None
    exact: bool = False  #: whether some elements admit no error

    def measure(self, got: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each element's error over its bound, and the root-mean-square error."""
        if self.bound is None:
            ratio = torch.where(got == self.truth, 0, math.inf).double()
            return ratio, ratio.new_zeros(())
        got = widened(got)
        error = (got - self.truth).abs()
        ratio = (error / self.bound).nan_to_num_(math.inf, math.inf)
        if self.special is not None:
            ratio.masked_fill_(self.special & _same_special(got, self.truth), 0)
        if self.excused is not None:
            ratio.masked_fill_(self.excused, 0)
        return ratio, _rms(error) if self.overall else ratio.new_zeros(())

    def zeros_would_fail(self) -> bool:
        size = _finite(self.truth.abs()) if self.bound is not None else self.truth != 0
        return bool((size > (0 if self.bound is None else self.bound)).any())


def expect(
    truth: torch.Tensor,
    peer: torch.Tensor,
    scale: ErrorScale | None,
    summing: Callable[[int], Summation],
    *,
    terms: int,
    sensitivity: float,
    whole_inputs: bool,
    zero_mean: bool,
) -> Expected:
    """`peer` is PyTorch's result at the dtype. `terms` and `sensitivity` serve where there is no `scale`."""
    dtype = peer.dtype
    if not (peer.is_floating_point() or peer.is_complex()) or not truth.numel():
        return Expected(dtype, truth.to(dtype))
    truth, peer = widened(truth), widened(peer)
    unit, limits = unit_roundoff(dtype), torch.finfo(dtype)
    size, peer_error = _finite(truth.abs()), _finite((peer - truth).abs())
    slack: torch.Tensor | float = 0.0
    if derived := scale is None:
        nearby = 2 * (size + _rms(size))
        scale, slack = ErrorScale(nearby, terms, stages=nearby), 4 * (peer_error.max() + sensitivity)
    assert scale is not None
    sums = summing(scale.terms)
    summed = scale.summed.double().expand(truth.shape)
    stages = torch.as_tensor(scale.stages, dtype=torch.float64, device=truth.device).expand(truth.shape)
    underflow = 2 * limits.smallest_normal * (limits.eps if dtype.itemsize == 1 or limits.max < 1e5 else 1)
    bound = unit * (size + stages) + sums.worst * (1 + unit) * summed + slack + underflow
    expected = Expected(dtype, truth, bound.nan_to_num(math.inf, math.inf))

    if not (truth.isfinite() & peer.isfinite() & (size + _finite(bound) < limits.max)).all():
        _allow_for_special_values(expected, peer, limits.max)
    elif whole_inputs:
        few_enough = size <= 1 / unit if derived else (summed <= sums.exact_up_to) & (stages <= 1 / unit)
        _demand_exactness(expected, peer, few_enough, guessing=derived)
    elif zero_mean:
        expected.overall = _overall(size, peer_error, summed, stages, scale.terms, sums, unit, underflow)
    return expected


def _same_special(got: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    return (got == truth) | (got.isnan() & truth.isnan())


def _allow_for_special_values(expected: Expected, peer: torch.Tensor, largest: float) -> None:
    truth, bound = expected.truth, expected.bound
    assert bound is not None
    size, margin = truth.abs(), _finite(bound)
    borderline = (size - largest).abs() <= margin
    if not truth.is_complex():
        truth = expected.truth = torch.where(size - margin > largest, truth * math.inf, truth)
    expected.special = ~truth.isfinite()
    expected.excused = borderline | ((expected.special | ~peer.isfinite()) & ~_same_special(peer, truth))


def _demand_exactness(expected: Expected, peer: torch.Tensor, where: torch.Tensor, *, guessing: bool) -> None:
    """Where whole numbers give whole numbers, and PyTorch gets them exactly, so must the kernel."""
    truth, bound = expected.truth, expected.bound
    assert bound is not None
    parts = torch.view_as_real(truth) if truth.is_complex() else truth
    rounded = widened(truth.to(expected.dtype))
    if not ((parts == parts.round()).all() & ((peer == rounded) | ~where).all()):
        return
    # A few whole numbers can come by chance from an operator that isn't exact, as a softmax of one does.
    if guessing and len(parts.unique()) < 5:
        return
    expected.truth, expected.bound = torch.where(where, rounded, truth), bound.masked_fill(where, _EXACT)
    expected.exact = True


def _overall(
    size: torch.Tensor,
    peer_error: torch.Tensor,
    summed: torch.Tensor,
    stages: torch.Tensor,
    terms: int,
    sums: Summation,
    unit: float,
    underflow: float,
) -> Overall | None:
    squares = (size / size.max()).square()
    weighty = squares.sum().square() / squares.square().sum()  # how many elements the mean rests on
    measured = torch.stack([weighty, *map(_rms, (size, peer_error, _finite(summed), _finite(stages)))])
    count, value, of_torch, of_summed, of_stages = measured.tolist()
    if not count >= _FEWEST_FOR_STATISTICS:
        return None
    of_torch = max(of_torch, 0.4 * unit * value)  # no less than rounding the result costs
    uncancelled = max(value, of_summed / math.sqrt(max(terms, 1)))
    common = 2 * of_torch + unit * of_stages / 2 + underflow
    return Overall(
        of_torch, common + sums.typical * uncancelled, common + _SPLIT_ROUNDINGS * unit * uncancelled
    )
