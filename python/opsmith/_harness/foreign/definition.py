"""A FlashInfer-Bench definition: the axes, the tensors that are made of them, and the reference."""

import ast
import keyword
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opsmith._harness.foreign.dataset import Fields

Axes = dict[str, int]

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: float(base) ** power,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_BAD_EXPRESSION = (SyntaxError, ValueError, ArithmeticError, TypeError, RecursionError)


@dataclass(frozen=True)
class Declared:
    """An input or an output."""

    axes: list[str] | None  #: None for a Python number
    dtype: torch.dtype

    def shape(self, sizes: Axes) -> tuple[int, ...]:
        return tuple(int(axis) if axis.isdecimal() else sizes[axis] for axis in self.axes or ())


class Definition:
    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self.reference: str = fields.get("reference", str)
        if fields.values.get("op_type") == "sampling":
            raise fields.error("op_type", "is sampling, whose random results no reference can check")
        self.constants: Axes = {}
        self.variables: list[str] = []
        self._expressions: dict[str, Fields] = {}
        for name, axis in (axes := fields.part("axes").parts()).items():
            if (kind := axis.get("type", str)) == "const":
                self.constants[name] = axis.size("value")
            elif kind == "var":
                self.variables.append(name)
            elif kind == "expr":
                self._expressions[name] = axis
            else:
                raise axis.error("type", f"is {kind!r}, but must be const, var or expr")
        self.inputs, self.outputs = (
            {name: _declared(each, axes) for name, each in fields.part(key).parts().items()}
            for key in ("inputs", "outputs")
        )
        if odd := [name for name in self.inputs if not name.isidentifier() or keyword.iskeyword(name)]:
            raise fields.error("inputs", f"has {odd[0]!r}, which can't name a parameter")
        self._constraints = fields.strings("constraints")

    def sizes(self, variables: Axes) -> Axes:
        """Adds the constant axes, and those that are expressions."""
        sizes = variables | self.constants
        for name, axis in self._expressions.items():
            text = axis.get("expression", str)
            try:
                value = _evaluate(text, sizes)
                if value < 0 or value % 1:
                    raise ValueError(f"it gives {value}")
            except _BAD_EXPRESSION as error:
                raise axis.error("expression", f"is {text!r}, which is no size: {error}") from None
            sizes[name] = int(value)
        return sizes

    def sizes_in(self, arguments: Sequence[Any]) -> Axes:
        """Reads the axes off a call's tensors. Raises ValueError if the definition doesn't allow them."""
        pairs = zip(self.inputs.items(), arguments, strict=True)
        tensors = [(name, each, x) for (name, each), x in pairs if each.axes is not None]
        seen = {a: n for _, each, x in tensors for a, n in zip(each.axes or (), x.shape, strict=False)}
        used = {axis for each in self.outputs.values() for axis in each.axes or ()}
        if unknown := [name for name in self.variables if name in used and name not in seen]:
            raise ValueError(f"only a workload can give the axis {unknown[0]}")
        sizes = self.sizes({name: seen[name] for name in self.variables if name in seen})
        for name, each, x in tensors:
            if tuple(x.shape) != each.shape(sizes):
                raise ValueError(
                    f"the definition makes {name} {list(each.shape(sizes))}, not {list(x.shape)}"
                )
        return sizes

    def unmet(self, sizes: Axes) -> set[str]:
        """Returns the constraints that fail. Those on tensors' values, and those in prose, are left out."""

        def fails(text: str) -> bool:
            try:
                return not _evaluate(text, sizes)
            except _BAD_EXPRESSION:
                return False

        return set(filter(fails, self._constraints))


def _declared(fields: Fields, axes: Mapping[str, object]) -> Declared:
    name = fields.get("dtype", str)
    if name.startswith("float4"):
        raise fields.error("dtype", f"is {name}, which PyTorch can't convert, so it can't be checked")
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise fields.error("dtype", f"is {name!r}, but must be one such as float32, bfloat16 or int32")
    if (shape := fields.get("shape", list, default=None)) is None:
        return Declared(None, dtype)
    if unknown := [axis for axis in map(str, shape) if axis not in axes and not axis.isdecimal()]:
        raise fields.error("shape", f"has {unknown[0]!r}, which is not one of the axes")
    return Declared(list(map(str, shape)), dtype)


def _evaluate(text: str, sizes: Axes) -> Any:
    def value(node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.Name(id=name) if name in sizes:
                return sizes[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
        raise ValueError(f"{ast.unparse(node)} is neither a known axis nor arithmetic")

    return value(ast.parse(text.strip(), mode="eval").body)
