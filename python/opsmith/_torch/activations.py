"""Recognising an activation in a graph by what it computes, however a model or a decomposition spells it.

The nodes are evaluated symbolically into a normal form, and compared term by term with each activation.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opsmith._torch.graphs import CAST, aten, is_tensor, value

#: A function's name and its argument's terms. The variable is ("x", ()).
Factor = tuple[str, tuple[Any, ...]]
#: The factors in order, and the coefficient.
Term = tuple[tuple[Factor, ...], float]
Users = Callable[[Node], list[Node]]

_MOST_FACTORS = 4
_MOST_NODES = 24


class NotAnActivation(ArithmeticError):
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
            raise NotAnActivation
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
            raise NotAnActivation
        return self * self if exponent == 2 else self * self * self


X = Formula((((("x", ()),), 1.0),))


def formula(value: object) -> Formula:
    if isinstance(value, Formula):
        return value
    if not isinstance(value, int | float):
        raise NotAnActivation
    return Formula((((), float(value)),))


def _equal(found: Any, wanted: Any, dtype: torch.dtype) -> bool:
    """Compares terms, with their constants rounded to `dtype`."""
    if isinstance(wanted, tuple):
        return len(found) == len(wanted) and all(map(_equal, found, wanted, [dtype] * len(wanted)))
    if not isinstance(wanted, float):
        return bool(found == wanted)
    # A constant that no dtype holds, such as 1/√2, differs in its last place by how it was computed.
    is_exact = (2 * wanted).is_integer()
    unit = torch.finfo(dtype).eps
    return math.isclose(found, wanted, rel_tol=unit / 4 if is_exact else unit)


def _sigmoid(x: Formula) -> Formula:
    return formula(1) / (1 + (-1 * x).inside("exp"))


def _cubic(x: Formula) -> Formula:
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


def _gelu(x: Formula, approximate: str = "none") -> Formula:
    curve = _cubic(x).inside("tanh") if approximate == "tanh" else (x * math.sqrt(0.5)).inside("erf")
    return 0.5 * x * (1 + curve)


_SIGMOIDS = _sigmoid, lambda x: 0.5 + 0.5 * (0.5 * x).inside("tanh")
_SPELLINGS = {
    "gelu": [_gelu(X)],
    "gelu_tanh": [_gelu(X, "tanh"), X * _sigmoid(2 * _cubic(X))],
    "silu": [X * sigmoid(X) for sigmoid in _SIGMOIDS],
    "sigmoid": [sigmoid(X) for sigmoid in _SIGMOIDS],
}
#: Each takes its operator's arguments, of which the first is a formula.
_STEPS: dict[object, Callable[..., Formula]] = {
    aten.add.Tensor: lambda x, y, alpha=1: x + formula(y) * alpha,
    aten.sub.Tensor: lambda x, y, alpha=1: x + formula(y) * -1 * alpha,
    aten.mul.Tensor: Formula.__mul__,
    aten.div.Tensor: Formula.__truediv__,
    aten.pow.Tensor_Scalar: Formula.__pow__,
    aten.neg.default: lambda x: -1 * x,
    aten.reciprocal.default: lambda x: x.inside("reciprocal"),
    aten.exp.default: lambda x: x.inside("exp"),
    aten.erf.default: lambda x: x.inside("erf"),
    aten.tanh.default: lambda x: x.inside("tanh"),
    aten.sigmoid.default: _sigmoid,
    aten.silu.default: lambda x: x * _sigmoid(x),
    aten.gelu.default: _gelu,
}


def activation_after(
    entry: Node, is_cast: Callable[[Node], bool], users: Users
) -> tuple[str, list[Node]] | None:
    """The activation that alone uses `entry`, and its nodes in order. Casts may be among them."""
    if [user.target for user in users(entry)] == [aten.relu.default]:
        return "relu", users(entry)
    region = _elementwise_region(entry, is_cast)
    dtype = torch.promote_types(value(entry).dtype, torch.float32) if is_tensor(entry) else torch.float64
    formulas: dict[Node, Any] = {entry: X}
    longest = None
    for node in region:
        with suppress(ArithmeticError):  # then neither this node nor its users make an activation
            first, *others = map_arg(node.args, formulas.get)
            step = (lambda x, _dtype: x) if node.target is CAST else _STEPS[node.target]
            found = formulas[node] = step(formula(first), *others, **node.kwargs)
            for name, spellings in _SPELLINGS.items():
                agrees = any(_equal(found.terms, spelling.terms, dtype) for spelling in spellings)
                if agrees and (nodes := _enclosed(node, region, users)):
                    longest = name, nodes
    return longest


def _elementwise_region(entry: Node, is_cast: Callable[[Node], bool]) -> list[Node]:
    """The nodes that depend on `entry` and on constants alone, each after its inputs."""
    region = [entry]
    for node in region:
        for user in node.users:
            joins = (user.target in _STEPS or is_cast(user)) and user not in region
            if joins and len(region) < _MOST_NODES and all(each in region for each in user.all_input_nodes):
                region.append(user)
    return region[1:]


def _enclosed(last: Node, region: list[Node], users: Users) -> list[Node]:
    """The nodes that make `last`, or none if anything else needs one of them or their input."""
    needed = {last}
    for node in reversed(region):
        if node in needed:
            needed.update(node.all_input_nodes)
    if any(user not in needed for node in needed - {last} for user in users(node)):
        return []
    return [node for node in region if node in needed]
