"""Judges results that have more than one right value, because ties may fall either way."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opsmith._harness.reference import BadCase, Reference, noise_like, unit_roundoff, widened
from opsmith._spec.case import Arguments
from opsmith._spec.discovery import parameter_names
from opsmith._spec.operand import is_inexact

#: Marks the elements of a result that are wrong.
Judge = Callable[[Tensor], Tensor]

_TIE_BREAKS = 16


def judge_for(reference: Reference, arguments: Arguments, index: int, truth: Tensor) -> Judge | None:
    """Returns None if the usual bounds apply to that result. `truth` has the result's dtype."""
    compare = reference.spec.compare
    if own := compare if callable(compare) else compare.get(index):
        return _by_comparison(truth, own, arguments)
    rounds = any(isinstance(each, Tensor) and is_inexact(each) for each in arguments.values())
    if rounds and not is_inexact(truth) and not reference.declaration.is_built_in:
        return _up_to_ties(truth, _tie_breaks(reference, arguments, index))
    return None


def _by_comparison(truth: Tensor, compare: Callable[..., Any], arguments: Arguments) -> Judge:
    named = {name: value for name, value in arguments.items() if name in parameter_names(compare)}

    def refused(got: Tensor) -> Tensor:
        try:
            verdict = compare(got, truth, **named)
        except (AssertionError, IndexError, RuntimeError):  # A wrong index may raise either of the last two.
            if got is truth and not truth.isnan().any():
                raise
            verdict = False
        right = torch.as_tensor(True if verdict is None else verdict, device=got.device).bool()
        return ~(right if right.shape == got.shape else right.all().expand(got.shape))

    try:
        usual = refused(truth)  # What it refuses here, such as a NaN, says nothing about a kernel.
    except Exception as error:
        raise BadCase(
            f"compare fails on the reference's own result: {type(error).__name__}: {error}"
        ) from error
    return lambda got: refused(got) & ~usual


def _up_to_ties(truth: Tensor, others: Iterator[Tensor]) -> Judge:
    """An integer may differ where the reference's own changes with a rounding of the inputs."""
    settled = torch.ones_like(truth, dtype=torch.bool)

    def wrong(got: Tensor) -> Tensor:
        differs = got != truth
        while (differs & settled).any() and (other := next(others, None)) is not None:
            if other.shape == truth.shape:
                settled.logical_and_(other == truth)
        return differs & settled

    return wrong


def _tie_breaks(reference: Reference, arguments: Arguments, index: int) -> Iterator[Tensor]:
    """Yields the result for inputs that are moved by about a rounding, each way in turn."""

    def moved(value: Any, seed: int, sign: int) -> Any:
        if not isinstance(value, Tensor) or not is_inexact(value):
            return value
        sizes = widened(value).abs().nan_to_num(0, 0, 0)
        step = max(unit_roundoff(value.dtype) / 4, 2.0**-21 if value.itemsize <= 4 else 2.0**-50)
        return widened(value) + sign * step * (sizes + sizes.mean() / 1024) * noise_like(sizes, seed)

    for trial in range(_TIE_BREAKS):
        for sign in (1, -1):
            others = {name: moved(x, trial * 64 + i, sign) for i, (name, x) in enumerate(arguments.items())}
            try:
                yield reference.results(others, wide=True)[index]
            except BadCase:
                return
