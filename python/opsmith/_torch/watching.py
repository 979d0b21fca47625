"""A dispatch mode that sees every product of eager code, inside composite and control-flow operators too."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._torch import compat, products
from opsmith._torch.lowering import lowering_of

aten = torch.ops.aten

_COMPOSITE = compat.DispatchKey.CompositeImplicitAutograd
_CONTROL_FLOW = ("cond", "while_loop", "while_loop_stack_output", "map_impl", "scan", "invoke_subgraph")


class ProductWatcher(compat.DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._column: Tensor | None = None  #: the last result, if it was a vector that was reshaped to one

    def run_product(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Makes a call of one of Opsmith's products, or of one of PyTorch's that they can stand for."""
        raise NotImplementedError

    def note_left(self, operator: str, problem: str, reason: str, needs_gradient: bool) -> None:
        """Is called for each product that PyTorch has run."""
        raise NotImplementedError

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # the mode is off while a graph is compiled, and sees the calls that it then makes

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, column, self._column = kwargs or {}, self._column, None
        if isinstance(func, compat.HigherOrderOperator):
            if func.name() in _CONTROL_FLOW:
                return func(*(self._watched(each) if callable(each) else each for each in args), **kwargs)
        elif lowering_of(func) or products.is_own_product(func):
            return self.run_product(func, args, kwargs)
        elif not types and is_composite(func) and not any(getattr(x, "is_nested", False) for x in args):
            self._column = column
            with self:  # where autograd is off, as under inference_mode, linear and its like come whole
                return compat.call_at_key(func, _COMPOSITE, *args, **kwargs)
        if reason := products.reason_to_leave(products.wrapped_by(func, args)):
            return self.run_left(func, args, kwargs, reason)
        result = func(*args, **kwargs)
        # `torch.outer` reaches a mode only as these two steps.
        if func in (aten.view.default, aten._reshape_alias.default) and args[0].dim() == 1:
            self._column = result if result.shape[1:] == (1,) else None
        elif (
            func in (aten.mul.Tensor, aten.mul.out) and args[0] is column and getattr(args[1], "ndim", 0) == 1
        ):
            problem = products.problem_of(func, args, kwargs)
            self.note_left(products.OUTER, problem, products.ELEMENTWISE, False)
        return result

    def run_left(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], reason: str) -> Any:
        result = func(*args, **kwargs)
        needs_gradient = torch.is_grad_enabled() and compat.any_requires_grad(*args)
        name = products.name_of(products.wrapped_by(func, args))
        self.note_left(name, products.problem_of(func, args, kwargs), reason, needs_gradient)
        return result

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            with self:
                return function(*args)

        return watched


@functools.cache
def is_composite(func: Any) -> bool:
    """Whether it is nothing but calls of other operators."""
    has = functools.partial(compat.has_kernel_for, func.name())
    return func.namespace == "aten" and has(_COMPOSITE) and not has("CPU") and not has("CUDA")
