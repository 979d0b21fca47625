"""Propagating pruning through a model."""

import difflib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opsmith.sparse._attribute import Attribute, as_attribute

if TYPE_CHECKING:
    import torch


def propagate(
    model: "torch.nn.Module", example_inputs: Any, masks: Mapping[str, Any], *, probe: bool = False
) -> dict[str, Any]:
    """The masks, with every further weight pruned that can no longer affect the masked model's output.

    `masks` goes from parameters' names to masks, which are True where a weight is kept, or to Attributes. The
    result has those names, in the same form, and any other parameter that gets pruned.

    Nothing propagates through an operator that has no rule, unless `probe` has it tried on random inputs.
    """
    expect_module("propagate", model)
    from opsmith._pruning.rebuild import plain_copy

    twin, attributes = plain_copy(model)
    attributes = propagated(twin, example_inputs, with_masks("propagate", twin, attributes, masks), probe)
    return {
        name: attribute
        if isinstance(masks.get(name), Attribute)
        else attribute.mask.to(twin.get_parameter(name).device)
        for name, attribute in attributes.items()
    }


def propagated(
    model: "torch.nn.Module", example_inputs: Any, attributes: Mapping[str, Attribute], probe: bool
) -> dict[str, Attribute]:
    """For a copy with no masks built in. A tied parameter may have another attribute under each name."""
    import torch

    from opsmith._pruning.rebuild import names_by_parameter
    from opsmith._pruning.propagation import propagate_masks
    from opsmith._pruning.trace import trace

    parameters = names_by_parameter(model)
    kept = [torch.zeros(x.shape, dtype=torch.bool, device="cpu") for x in parameters]
    for mask, (parameter, names) in zip(kept, parameters.items(), strict=True):
        for name in names:
            mask |= attributes[name].mask if name in attributes else True
        # The example must see the masked weights, since a layer may rescale its own, as `max_norm` does.
        if not mask.all():
            parameter.data.masked_fill_(~mask.to(parameter.device), 0)
    found = propagate_masks(trace(model, example_inputs), kept, probe)
    return {
        name: Attribute(attributes[name].bits * mask) if name in attributes else Attribute.from_mask(mask)
        for mask, names in zip(found, parameters.values(), strict=True)
        for name in names
        if name in attributes or not mask.all()
    }


def with_masks(
    function: str, model: "torch.nn.Module", attributes: Mapping[str, Attribute], masks: Mapping[str, Any]
) -> dict[str, Attribute]:
    """Each of `masks` is its parameter's, and so holds under all the names of a tied one."""
    from opsmith._pruning.rebuild import names_by_parameter

    parameters, names = dict(model.named_parameters(remove_duplicate=False)), names_by_parameter(model)
    joined = dict(attributes)
    for name, given in _checked(function, parameters, masks).items():
        for each in names[parameters[name]]:
            earlier = joined.get(each, given)
            # A plain mask says nothing of widths.
            widths, other = (given, earlier) if isinstance(masks[name], Attribute) else (earlier, given)
            joined[each] = Attribute(widths.bits * other.mask)
    return joined


def expect_module(function: str, model: object) -> None:
    import torch

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function}: model has type {type(model).__name__}, but must be a torch.nn.Module")


def _checked(
    function: str, parameters: Mapping[str, "torch.Tensor"], masks: Mapping[str, Any]
) -> dict[str, Attribute]:
    if not isinstance(masks, Mapping):
        raise TypeError(f"{function}: masks has type {type(masks).__name__}, but must be a dict")
    checked = {}
    for name, given in masks.items():
        if name not in parameters:
            close = difflib.get_close_matches(str(name), parameters, n=1)
            hint = f": did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"{function}: masks has {name!r}, which isn't a parameter of the model{hint}")
        checked[name] = as_attribute(given, f"{function}: the mask of {name}")
        if checked[name].shape != parameters[name].shape:
            raise ValueError(
                f"{function}: the mask of {name} has shape {list(checked[name].shape)}, but the parameter "
                f"has shape {list(parameters[name].shape)}"
            )
    return checked
