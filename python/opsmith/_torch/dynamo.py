"""Has Dynamo put a call of one of our functions into its graph as it is.

The function then gets fake tensors, and hands them over to the registered operator.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import WrapperUserFunctionVariable

from opsmith._runtime.operators import operator_of
from opsmith._torch.library import registered
from opsmith._torch.pytree import from_tensors
from opsmith._torch.sparse import slots_of
from opsmith.sparse._matrix import Matrix


def allow(function: Callable[..., Any]) -> None:
    """Dynamo sees the call with its arguments packed. It would refuse a Matrix, and a strided `out=`."""

    signature = registered(operator_of(function)).signature
    positional = (
        inspect.signature(function).parameters if inspect.isfunction(function) else signature.positional
    )
    numbers = {*signature.numbers, *(i for i, name in enumerate(positional) if name in signature.numbers)}

    def packed(arguments: dict[Any, Any], matrices: dict[Any, Any]) -> Any:
        given = arguments | {key: from_tensors(*parts) for key, parts in matrices.items()}
        args = [given.pop(key) for key in range(sum(isinstance(key, int) for key in given))]
        return function(*args, **given)

    def packing(*args: Any, **kwargs: Any) -> Any:
        given = [*enumerate(args), *kwargs.items()]
        return packed(
            {key: _read(x) if key in numbers else x for key, x in given if not isinstance(x, Matrix)},
            {key: _parts(x) for key, x in given if isinstance(x, Matrix)},
        )

    packed.__name__ = function.__name__
    torch.compiler.allow_in_graph([function, packed])
    vars(function)["_packing"] = packing
    handlers = VariableBuilder._id_dispatch()
    handlers[id(function)] = _as_packing
    weakref.finalize(function, handlers.pop, id(function), None)


def _parts(matrix: Matrix) -> tuple[Any, ...]:
    indptr, indices, _ = slots_of("", matrix).values()
    return indptr, indices, torch.as_tensor(matrix.values), matrix.shape


def _read(number: Any) -> Any:
    """Dynamo must see a number being read from a tensor, to track it or to end its graph there."""
    if isinstance(number, list | tuple):
        return [_read(each) for each in number]
    return number.item() if isinstance(number, torch.Tensor) and not number.requires_grad else number


def _as_packing(builder: VariableBuilder, function: Any) -> WrapperUserFunctionVariable:
    builder.install_guards(GuardBuilder.ID_MATCH)
    return WrapperUserFunctionVariable(function, "_packing", source=builder.source)
