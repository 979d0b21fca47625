"""Makes a failing case small."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from opsmith._harness.check.resize import describes_layout, resized, sizes_of
from opsmith.spec import Built, Case

_SECONDS = 2.0
_SIZES = sorted({2**power + extra for power in range(16) for extra in (0, 1)})
_PLAIN = {"_order": "", "_step": 0, "_multiple": 1, "_offset": 0, "_broadcast": (), "_strides": None}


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
    sizes = sizes_of(case)
    for limit in (limit for limit in _SIZES if limit < max(sizes, default=0)):
        if part := resized(case, {size: limit for size in sizes if size > limit}):
            yield part


def _smaller(case: Case) -> Iterator[Case]:
    yield from filter(
        None, (resized(case, {old: new}) for new in _SIZES for old in sizes_of(case) if new < old)
    )
    for name, operand in {} if describes_layout(case) else case._operands().items():
        yield case.replace(**{name: replace(operand, **_PLAIN)})  # type: ignore[arg-type]
