"""Replacing a Relax function's products and convolutions, and their epilogues, with calls of Opsmith."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from opsmith._tvm import runtime

#: A function with one of these attributes is already a partition or a fused group, which is left alone.
_OWNED = {"Codegen", "Composite", "Primitive"}
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_ACTIVATIONS = {f"relax.nn.{name}": name for name in ("relu", "gelu", "gelu_tanh", "silu")}
_ACTIVATIONS["relax.sigmoid"] = "sigmoid"


@dataclass
class Partition:
    operator: str
    last: Any  #: the variable whose value the call makes
    tensors: dict[str, Any]
    axes: dict[str, list[int]]  #: the permutation by which the operator sees each tensor
    options: dict[str, Any]


class Finder:
    def __init__(self, function: relax.Function) -> None:
        self._values: dict[Any, Any] = dict(relax.analysis.get_var2val(function))
        self._users: dict[Any, list[Any]] = defaultdict(list)
        self._claimed: set[Any] = set()
        for variable, value in self._values.items():
            for used in relax.analysis.all_vars(value):
                self._users[used].append(variable)

    def partition_from(self, variable: Any) -> Partition | None:
        name = _operator(self._values.get(variable))
        if name not in ("relax.matmul", "relax.nn.conv2d") or variable in self._claimed:
            return None
        call = self._values[variable]
        if not all(_is_known(each) for each in (variable, *call.args)):
            return None
        found = (self._product if name == "relax.matmul" else self._convolution)(variable, call)
        if found:
            self._claimed.add(found.last)
        return found

    def _product(self, variable: Any, call: Any) -> Partition | None:
        a, b = call.args
        given, wanted = _dtype(a), _dtype(variable)
        widens = (given, wanted) in (("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32"))
        if _dtype(b) != given or not (widens or (given == wanted and given in _FLOATS)):
            return None
        rank, order = b.ty.ndim, list(range(b.ty.ndim))
        if self._is_local(b) and _operator(source := self._values.get(b, b)) == "relax.permute_dims":
            axes = source.attrs.axes
            b, order = source.args[0], order[::-1] if axes is None else [int(axis) % rank for axis in axes]
        found = Partition("matmul", variable, {"a": a, "b": b}, {"b": order}, {"out_dtype": wanted})
        bias = self._take_addend(found)
        if rank <= 2 and wanted in _FLOATS:
            self._take_activation(found)
        if rank <= 2 and (bias is not None or "activation" in found.options):
            found.operator, found.axes = "linear", {"weight": order[::-1]}
            found.tensors = {"x": a, "weight": b} | ({} if bias is None else {"bias": bias})
        elif bias is not None:
            found.operator, found.tensors["c"] = "addmm", bias
        return found

    def _convolution(self, variable: Any, call: Any) -> Partition | None:
        (x, weight), attrs = call.args, call.attrs
        top, left, bottom, right = map(int, attrs.padding)
        layouts = {"x": attrs.data_layout, "weight": attrs.kernel_layout, "out": attrs.out_layout}
        wanted = {"x": "NCHW", "weight": "OIHW", "out": "NCHW"}
        is_plain = all(sorted(str(layouts[name])) == sorted(wanted[name]) for name in wanted)
        dtypes = {_dtype(each) for each in (x, weight, variable)}
        if not is_plain or (top, left) != (bottom, right) or len(dtypes) > 1 or _dtype(x) not in _FLOATS:
            return None
        axes = {name: [str(layouts[name]).index(letter) for letter in wanted[name]] for name in wanted}
        window = {
            "stride": list(map(int, attrs.strides)),
            "padding": [top, left],
            "dilation": list(map(int, attrs.dilation)),
            "groups": int(attrs.groups),
        }
        found = Partition("conv", variable, {"x": x, "weight": weight}, axes, window)
        by_channel = [size if axis == axes["out"][1] else 1 for axis, size in enumerate(_shape(variable))]
        if (bias := self._take_addend(found, by_channel)) is not None:
            found.tensors["bias"] = relax.op.reshape(bias, [by_channel[axes["out"][1]]])
        self._take_activation(found)
        return found

    def _take_addend(self, found: Partition, shape: list[Any] | None = None) -> Any:
        user, call = self._next(found)
        if _operator(call) != "relax.add":
            return None
        others = [argument for argument in call.args if not argument.same_as(found.last)]
        if len(others) != 1 or not _is_known(others[0]) or not _is_known(user):
            return None
        (addend,), rank = others, user.ty.ndim
        fits = _equal(_shape(user), _shape(found.last)) and _dtype(addend) == _dtype(found.last)
        if not fits or (shape and not _equal([1] * (rank - addend.ty.ndim) + _shape(addend), shape)):
            return None
        found.last = user
        self._claimed.add(user)
        return addend

    def _take_activation(self, found: Partition) -> None:
        user, call = self._next(found)
        if activation := _ACTIVATIONS.get(_operator(call)):
            found.last, found.options["activation"] = user, activation

    def _next(self, found: Partition) -> tuple[Any, Any]:
        """The only use of the partition's result: its variable and its value."""
        users = self._users[found.last]
        if not self._is_local(found.last) or len(users) != 1 or users[0] in self._claimed:
            return None, None
        return users[0], self._values[users[0]]

    @staticmethod
    def _is_local(variable: Any) -> bool:
        """Nothing outside its dataflow block can see it, and nothing inside has side effects."""
        return isinstance(variable, relax.DataflowVar)


def _operator(value: Any) -> str:
    return str(value.op.name) if isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op) else ""


def _is_known(value: Any) -> bool:
    return isinstance(value.ty, relax.TensorType) and isinstance(value.ty.shape, relax.ShapeExpr)


def _dtype(value: Any) -> str:
    return str(value.ty.dtype)


def _shape(value: Any) -> list[Any]:
    return list(value.ty.shape.values)


def _equal(first: list[Any], second: list[Any]) -> bool:
    return bool(tvm_ffi.structural_equal(relax.ShapeExpr(first), relax.ShapeExpr(second)))


def rewrite(module: tvm.IRModule) -> tuple[tvm.IRModule, int]:
    module = relax.transform.ConvertToDataflow(1)(relax.transform.Normalize()(module)).clone()
    count = 0
    for name, function in module.functions_items():
        if isinstance(function, relax.Function) and _OWNED.isdisjoint(function.attrs.keys()):
            rewriter = _Rewriter(module, Finder(function))
            module[name] = relax.analysis.remove_all_unused(rewriter.visit_expr(function))
            count += len(rewriter.partitions)
    return module, count


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):  # type: ignore[misc]
    def __init__(self, module: tvm.IRModule, finder: Finder) -> None:
        super().__init__(module)
        self._finder = finder
        self.partitions: dict[Any, Partition] = {}

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if found := self._finder.partition_from(binding.var):
            self.partitions[found.last] = found
        if found := self.partitions.get(binding.var):
            binding = relax.VarBinding(binding.var, _call_of(found))
        super().visit_var_binding_(binding)


def _call_of(partition: Partition) -> relax.Call:
    axes = {name: partition.axes.get(name) for name in [*partition.tensors, "out"]}
    text = tvm.ir.StringImm(runtime.encode(partition.operator, axes, partition.options))
    return relax.call_dps_packed(runtime.FUNCTION, [text, *partition.tensors.values()], partition.last.ty)
