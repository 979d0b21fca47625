"""Makes a failing case small, with no knowledge of what its sizes mean."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from opsmith.spec import Built, Case, Operand

_SECONDS = 2.0
_SIZES = sorted({2**power + extra for power in range(16) for extra in (0, 1)})
_LARGEST_STEP = 4  # In an option, a number up to this is a stride or a padding, and not a size.


def shrink(case: Case, still_fails: Callable[[Case], bool]) -> Case:
    """`still_fails` must give False for a case that makes no sense."""
    if any(isinstance(value, Built) for value in case.given.values()):
        return case
    deadline = time.process_time() + _SECONDS
    tried = {str(case)}
    while True:
        for smaller in _smaller(case):
            if time.process_time() > deadline:
                return case
            if str(smaller) not in tried:
                tried.add(str(smaller))
                if still_fails(smaller):
                    case = smaller
                    break
        else:
            return case


def growing(case: Case) -> Iterator[Case]:
    """Yields ever larger parts of a case, so that the first one to crash is small."""
    if any(isinstance(value, Built) for value in case.given.values()):
        return
    sizes = sorted({size for operand in case._operands().values() for size in operand.shape})
    for limit in (limit for limit in _SIZES if limit < max(sizes, default=0)):
        part = case
        for size in (size for size in sizes if size > limit):
            part = _resized(part, size, limit)
        yield part


def _smaller(case: Case) -> Iterator[Case]:
    operands = case._operands()
    # Equal sizes change together, since the operator may need them equal.
    sizes = sorted({size for operand in operands.values() for size in operand.shape}, reverse=True)
    for new in _SIZES:
        for old in sizes:
            if new < old:
                yield _resized(case, old, new)
    for name, operand in operands.items():
        yield case.replace(**{name: Operand(operand.shape, operand.dtype, _values=operand._values)})


def _resized(case: Case, old: int, new: int) -> Case:
    def resized(value: object) -> object:
        if isinstance(value, Operand):
            return replace(value, shape=tuple(new if size == old else size for size in value.shape))
        if isinstance(value, tuple | list) and old > _LARGEST_STEP:
            return tuple(new if size == old else size for size in value)
        return value

    return case.replace(**{name: resized(value) for name, value in case.given.items()})
