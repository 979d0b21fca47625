"""A quick test that what was timed computed the right thing. `check` is the thorough one."""

import math
from typing import Any

import torch
import torch.utils.dlpack

from opsmith._harness.bench.operands import tensors_in

# What summing in another order may cost, in units of the dtype's epsilon. Narrower types sum in float32.
_REORDERING = {torch.float32: 256, torch.float64: 256, torch.complex64: 256, torch.complex128: 256}
_LOWERED = {"tf32": 2e-3, "fp16": 3e-2}


def results_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in results_in(item)]
    if hasattr(value, "__dlpack__") and not isinstance(value, torch.Tensor):
        return [torch.utils.dlpack.from_dlpack(value)]
    return [torch.tensor(value)] if isinstance(value, int | float | complex) else list(tensors_in(value))


def _error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The larger of the relative errors in the 2-norm and the maximum norm, which sees a single bad tile."""
    if not got.numel():
        return 0.0
    wide = torch.complex128 if got.is_complex() or expected.is_complex() else torch.float64
    got, expected = got.to(expected.device, wide), expected.to(wide)
    difference = got - expected
    if not torch.isfinite(difference.sum()):
        agree = (got == expected) | (got.isnan() & expected.isnan())
        difference, expected = difference.masked_fill(agree, 0), expected.nan_to_num(0, 0, 0)
    norm = torch.linalg.vector_norm
    errors = [norm(difference, order) / norm(expected, order).clamp_min(1e-300) for order in (2, math.inf)]
    return float(torch.stack(errors).max().nan_to_num(math.inf, math.inf))


class Expected:
    """The right result, and how far an honest contender may be from it."""

    def __init__(self, exact: Any, *, usual: Any = None, precision: str | None = None) -> None:
        """`usual` is PyTorch's result at the working precision, whose error shows the case's difficulty."""
        self._exact = results_in(exact)
        self._least = _LOWERED.get(precision or "", 0.0)
        self._usual = list(map(_error, results_in(usual), self._exact)) or [0.0] * len(self._exact)

    def measure(self, result: Any) -> float | None:
        """The error, or None if there is nothing to compare. Raises ValueError if the result is wrong."""
        if not self._exact:
            return None
        results = results_in(result)
        shapes, wanted = ([list(tensor.shape) for tensor in each] for each in (results, self._exact))
        if shapes != wanted:
            raise ValueError(f"its results have the shapes {shapes}, not {wanted}")
        errors = [_error(got, exact) for got, exact in zip(results, self._exact, strict=True)]
        for got, error, usual in zip(results, errors, self._usual, strict=True):
            limit = 0.0
            if got.is_floating_point() or got.is_complex():
                rounding = torch.finfo(got.dtype).eps * _REORDERING.get(got.dtype, 2)
                limit = max(rounding, self._least, 4 * usual if math.isfinite(usual) else 0)
            if error > limit:
                raise ValueError(f"its result is wrong: the relative error is {error:.2g}, above {limit:.2g}")
        return max(errors)
