"""Functions of one variable in a normal form, so that two spellings of one can be compared term by term."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch

#: A function's name and its argument's terms. The variable is ("x", ()).
Factor = tuple[str, tuple[Any, ...]]
#: The factors in order, and the coefficient.
Term = tuple[tuple[Factor, ...], float]

_MOST_FACTORS = 4


class Unlike(ArithmeticError):
    """The formula is no activation, whatever follows it."""


@dataclass(frozen=True)
class Formula:
    """A sum of terms. Like terms are never merged: `(x + 2**23) - 2**23` rounds `x`, and isn't `x`."""

    terms: tuple[Term, ...]

    @classmethod
    def _sum(cls, terms: Iterable[Term]) -> Self:
        ordered = tuple(sorted(terms))
        products = {factors for factors, _ in ordered}
        if len(products) < len(ordered) or max(map(len, products)) > _MOST_FACTORS:
            raise Unlike
        return cls(ordered)

    def inside(self, function: str) -> "Formula":
        return Formula(((((function, self.terms),), 1.0),))

    def __add__(self, other: "Formula | float") -> Self:
        return self._sum(self.terms + formula(other).terms)

    def __mul__(self, other: "Formula | float") -> Self:
        return self._sum(
            (tuple(sorted(f + g)), a * b) for f, a in self.terms for g, b in formula(other).terms
        )

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: "Formula | float") -> Self:
        match formula(other).terms:
            case (((), divisor),):
                return self._sum((factors, a / divisor) for factors, a in self.terms)
        return self * formula(other).inside("reciprocal")

    def __pow__(self, exponent: float) -> Self:
        if exponent not in (2, 3):
            raise Unlike
        return self * self if exponent == 2 else self * self * self

    def equals(self, wanted: "Formula", dtype: torch.dtype) -> bool:
        """With the constants as `dtype` holds them."""
        return _equal(self.terms, wanted.terms, dtype)


X = Formula((((("x", ()),), 1.0),))


def formula(value: object) -> Formula:
    if isinstance(value, Formula):
        return value
    if not isinstance(value, int | float):
        raise Unlike
    return Formula((((), float(value)),))


def _equal(found: Any, wanted: Any, dtype: torch.dtype) -> bool:
    if isinstance(wanted, tuple):
        return len(found) == len(wanted) and all(map(_equal, found, wanted, [dtype] * len(wanted)))
    if not isinstance(wanted, float):
        return bool(found == wanted)
    # A constant that no dtype holds, such as 1/√2, differs in its last place by how it was computed.
    is_exact = (2 * wanted).is_integer()
    unit = torch.finfo(dtype).eps
    return math.isclose(found, wanted, rel_tol=unit / 4 if is_exact else unit)
