"""A model as a graph of PyTorch's operators, whose first inputs are its parameters."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from opsmith._models import split_inputs

_PRUNED = "_orig"


def parameters_of(model: nn.Module) -> tuple[dict[str, Tensor], dict[Tensor, Tensor]]:
    """Each parameter by each of its names, and its mask so far.

    One that `torch.nn.utils.prune` has renamed goes by its first name, and starts with that mask.
    """
    named: dict[str, Tensor] = {}
    masks: dict[Tensor, Tensor] = {}
    buffers = dict(model.named_buffers(remove_duplicate=False))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        mask = buffers.get(name.removesuffix(_PRUNED) + "_mask") if name.endswith(_PRUNED) else None
        named[name if mask is None else name.removesuffix(_PRUNED)] = parameter
        own = torch.ones(parameter.shape, dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0
        masks[parameter] = own | masks.get(parameter, own)
    return named, masks


def run_aside(model: nn.Module, example_inputs: Any) -> Any:
    """Without moving its running statistics."""
    buffers = {name: x.clone() for name, x in model.named_buffers()}
    with torch.no_grad():
        return torch.func.functional_call(model, buffers, *split_inputs(example_inputs))


def trace(model: nn.Module, parameters: list[Tensor], example_inputs: Any) -> Graph:
    args, kwargs = split_inputs(example_inputs)
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    buffers = dict(model.named_buffers())

    def forward(parameters: list[Tensor], buffers: dict[str, Tensor], args: Any, kwargs: Any) -> list[Tensor]:
        state = dict(zip(ordered, parameters, strict=True)) | buffers
        results = tree_leaves(torch.func.functional_call(model, state, args, kwargs))
        if hidden := [x for x in results if not isinstance(x, Tensor | int | float | str | None)]:
            raise TypeError(f"it returns a {type(hidden[0]).__name__}, whose tensors can't be seen")
        return [result for result in results if isinstance(result, Tensor)]

    ordered = [names[parameter] for parameter in parameters]
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    tracer = make_fx(torch.func.functionalize(forward), tracing_mode="fake", _allow_non_fake_inputs=True)
    try:
        with torch.no_grad():
            graph: Graph = tracer(parameters, buffers, args, kwargs).graph
    except Exception as error:
        raise ValueError(f"propagate: the model can't be traced: {type(error).__name__}: {error}") from error
    finally:
        for module, saved in attributes:  # hooks such as pruning's have left fake tensors in them
            vars(module).clear()
            vars(module).update(saved)
    return graph
