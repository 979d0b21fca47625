"""Tests quickly that what was timed computed the right thing. `check` is the thorough test."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.utils.dlpack

from opsmith._harness.bench.operands import Operands, bytes_of, tensors_in
from opsmith._harness.declaration import Declaration
from opsmith._harness.reference import Untouched, same_values, unit_roundoff
from opsmith._runtime.native import core
from opsmith._spec.operand import is_inexact


def results_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in results_in(item)]
    if hasattr(value, "__dlpack__") and not isinstance(value, torch.Tensor):
        return [torch.utils.dlpack.from_dlpack(value)]
    return [torch.tensor(value)] if isinstance(value, int | float | complex) else list(tensors_in(value))


def _error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """Returns the larger relative error of the 2-norm and the maximum norm, which sees a single bad tile."""
    if not got.numel():
        return 0.0
    wide = torch.complex128 if got.is_complex() or expected.is_complex() else torch.float64
    got, expected = got.to(expected.device, wide), expected.to(wide)
    difference = got - expected
    if not torch.isfinite(difference.sum()):
        difference = difference.masked_fill(same_values(got, expected), 0)
        expected = expected.nan_to_num(0, 0, 0)
    norm = torch.linalg.vector_norm
    errors = [norm(difference, order) / norm(expected, order).clamp_min(1e-300) for order in (2, math.inf)]
    return float(torch.stack(errors).max().nan_to_num(math.inf, math.inf))


class Expected:
    """`exact` holds the right results. `usual` holds PyTorch's at the working precision, if there are any."""

    def __init__(
        self,
        declaration: Declaration,
        exact: Any = None,
        usual: Any = None,
        precision: str = "highest",
        untouched: Sequence[Untouched] = (),
    ) -> None:
        self.declaration, self._precision, self._untouched = declaration, precision, untouched
        self._exact = results_in(exact)
        self._usual = list(map(_error, results_in(usual), self._exact)) or [0.0] * len(self._exact)

    def measure(self, result: Any, operands: Operands) -> float | None:
        """Returns the error of one call on the first set. Raises ValueError if the result is wrong."""
        if not self._exact:
            return None
        results = results_in(self.declaration.results(result, operands.sets[0]))
        shapes, wanted = ([list(tensor.shape) for tensor in each] for each in (results, self._exact))
        if shapes != wanted:
            raise ValueError(f"its results have the shapes {shapes}, not {wanted}")
        errors = [_error(got, exact) for got, exact in zip(results, self._exact, strict=True)]
        for got, error, usual in zip(results, errors, self._usual, strict=True):
            limit = 0.0
            if is_inexact(got):
                limit = core.normwise_tolerance(unit_roundoff(got.dtype), self._precision, usual)
            if error > limit:
                raise ValueError(f"its result is wrong: the relative error is {error:.2g}, above {limit:.2g}")
        self._expect_no_stray_writes(operands)
        return max(errors)

    def _expect_no_stray_writes(self, operands: Operands) -> None:
        after, before = operands.sets[0], operands.original
        for each in self._untouched:
            if complaint := each.complaint(after[each.name]):
                raise ValueError(complaint)
        for name in operands.mutated:  # With its elements put back, the whole storage must be as it was.
            after[name].copy_(before[name])
        for name in operands.mutated:
            if not torch.equal(*(bytes_of(each[name].untyped_storage()) for each in (after, before))):
                raise ValueError(f"it wrote between or around the elements of {name}")
