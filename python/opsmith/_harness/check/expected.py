"""The true value of one output, and how far from it each element may be."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from opsmith._harness.check.guarded import count_differences
from opsmith._harness.check.statistics import Pending, Statistics
from opsmith._harness.reference import unit_roundoff, widened
from opsmith._harness.ties import Judge
from opsmith._runtime.native import core
from opsmith.spec import ErrorScale

_FEWEST_FOR_STATISTICS = 100
_SPLIT_ROUNDINGS = 4  # Splitting float32 operands costs this many, even in a short sum.
_READ_AS_THEY_ARE = (torch.float32, torch.bfloat16, torch.float16, torch.complex64)


@dataclass(frozen=True)
class Overall:
    """Root-mean-square errors show a loss of precision that every single bound would allow."""

    of_torch: float
    limit: float
    #: For float32 on tensor cores, which counts as the highest precision only within twice PyTorch's error.
    limit_if_split: float


class Exactly:
    """An output of integers, or of no elements, must match exactly. The methods are those of WithinBounds."""

    overall = None

    def __init__(self, statistics: Statistics, truth: torch.Tensor) -> None:
        self.dtype, self.truth, self._statistics = truth.dtype, truth.contiguous(), statistics
        self._nonzero = count_differences(statistics, self.truth, torch.zeros_like(self.truth))

    @property
    def telling(self) -> bool:
        return self._nonzero() > 0

    def measure(self, got: torch.Tensor) -> Pending:
        wrong = count_differences(self._statistics, got, self.truth)
        return lambda: [math.inf if wrong() else 0, 0]

    def details(self, got: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.where(got == self.truth, 0, math.inf), None

    def wanted(self, index: tuple[int, ...], bound: float) -> torch.Tensor:
        return self.truth[index]


class Judged(Exactly):
    """An output that a user's comparison, or the rule for ties, decides on."""

    def __init__(self, statistics: Statistics, truth: torch.Tensor, judge: Judge) -> None:
        super().__init__(statistics, truth)
        self.judge = judge

    def measure(self, got: torch.Tensor) -> Pending:
        return functools.cache(lambda: [math.inf if self.judge(got).any() else 0, 0])

    def details(self, got: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.where(self.judge(got), math.inf, 0), None


@dataclass(frozen=True)
class Answer:
    """This mirrors the struct in src/check/passes.h, which has the rule for each element."""

    truth: torch.Tensor
    peer: torch.Tensor
    summed: torch.Tensor
    stages: torch.Tensor | None
    unit: float
    per_summed: float
    slack: float
    largest: float
    exact_size: float
    exact_summed: float
    exact_stages: float


class _Figures(NamedTuple):
    irregular: float
    inexact: float
    telling: float
    size_2: float
    size_4: float
    peer_error_2: float
    summed_2: float
    stages_2: float


class WithinBounds:
    """`peer` is PyTorch's result at the dtype. `terms` and `sensitivity` serve where there is no `scale`."""

    def __init__(
        self,
        statistics: Statistics,
        truth: torch.Tensor,
        peer: torch.Tensor,
        scale: ErrorScale | None,
        summing: Callable[[int], core.Summation],
        *,
        terms: int,
        sensitivity: float,
        whole_inputs: bool,
        zero_mean: bool,
    ) -> None:
        self.dtype, self.truth = peer.dtype, _plain(widened(truth))
        self._statistics, self._whole_inputs, self._zero_mean = statistics, whole_inputs, zero_mean
        unit, limits = unit_roundoff(self.dtype), torch.finfo(self.dtype)
        has_subnormals = self.dtype.itemsize == 1 or limits.max < 1e5
        self._underflow = slack = 2 * limits.smallest_normal * (limits.eps if has_subnormals else 1)
        self._guessing = scale is None
        if scale is None:
            scale, peer_error = _derived_scale(self.truth, peer, terms)
            slack += 4 * (peer_error + sensitivity)
        self._terms, self._sums = scale.terms, summing(scale.terms)
        unstaged = not isinstance(scale.stages, torch.Tensor) and scale.stages == 0
        self._answer = Answer(
            self.truth,
            _readable(_plain(peer)),
            self._for_each_element(scale.summed),
            None if unstaged else self._for_each_element(scale.stages),
            unit=unit,
            per_summed=self._sums.worst * (1 + unit),
            slack=slack,
            largest=limits.max,
            exact_size=1 / unit if self._guessing else math.inf,
            exact_summed=math.inf if self._guessing else self._sums.exact_up_to,
            exact_stages=math.inf if self._guessing else 1 / unit,
        )
        self._pending = statistics.queue(core.measure_answer, len(_Figures._fields), self._answer)

    @property
    def telling(self) -> bool:
        """Whether an output of zeros would fail."""
        return self._figures.telling > 0

    @functools.cached_property
    def overall(self) -> Overall | None:
        figures, unit = self._figures, self._answer.unit
        if figures.irregular or not self._zero_mean or not figures.size_4:
            return None
        weighty = figures.size_2 / figures.size_4 * figures.size_2  # The mean rests on this many elements.
        if not weighty >= _FEWEST_FOR_STATISTICS:
            return None
        squares = figures.size_2, figures.peer_error_2, figures.summed_2, figures.stages_2
        value, of_torch, of_summed, of_stages = (math.sqrt(each / self.truth.numel()) for each in squares)
        of_torch = max(of_torch, 0.4 * unit * value)  # Rounding the result costs at least this.
        uncancelled = max(value, of_summed / math.sqrt(max(self._terms, 1)))
        common = 2 * of_torch + unit * of_stages / 2 + self._underflow
        return Overall(
            of_torch,
            common + self._sums.typical * uncancelled,
            common + _SPLIT_ROUNDINGS * unit * uncancelled,
        )

    def measure(self, got: torch.Tensor, details: torch.Tensor | None = None) -> Pending:
        """Queues the largest error over its bound, and the sum of squared errors. `got` is contiguous."""
        return self._statistics.queue(
            core.measure_errors, 3, self._answer, _readable(got), self._exact, details
        )

    def details(self, got: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each element's error over its bound, and the bounds."""
        both = torch.empty(2, *got.shape, dtype=torch.float64, device=got.device)
        self.measure(got, both)
        return both[0], both[1]

    def wanted(self, index: tuple[int, ...], bound: float) -> torch.Tensor:
        peer = self._answer.peer[index]
        return peer if bound == 0 or not widened(peer).isfinite() else self.truth[index]

    @functools.cached_property
    def _figures(self) -> _Figures:
        return _Figures(*self._pending())

    @functools.cached_property
    def _exact(self) -> bool:
        """Where whole numbers give whole numbers, and PyTorch gets them exactly, so must the kernel."""
        if not self._whole_inputs or self._figures.irregular or self._figures.inexact:
            return False
        # A few whole numbers can come by chance from an operator that isn't exact, as a softmax of one does.
        parts = torch.view_as_real(self.truth) if self.truth.is_complex() else self.truth
        return not self._guessing or len(parts.unique()) >= 5

    def _for_each_element(self, values: torch.Tensor | float) -> torch.Tensor:
        wide = torch.as_tensor(values, dtype=torch.float64, device=self.truth.device)
        return _plain(wide.expand(self.truth.shape))


Expected = Exactly | WithinBounds


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype in _READ_AS_THEY_ARE else widened(tensor)


def _derived_scale(truth: torch.Tensor, peer: torch.Tensor, terms: int) -> tuple[ErrorScale, float]:
    """Returns a scale from the result's own size, and PyTorch's largest error."""
    size, peer_error = (each.abs().nan_to_num(0, 0, 0) for each in (truth, widened(peer) - truth))
    nearby = 2 * (size + torch.linalg.vector_norm(size) / math.sqrt(size.numel()))
    return ErrorScale(nearby, terms, stages=nearby), float(peer_error.max())
