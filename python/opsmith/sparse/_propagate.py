"""Spreading pruning through a model."""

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

    Nothing spreads through an operator that has no rule, unless `probe` has it tried on random inputs.
    """
    expect_module("propagate", model)
    from opsmith._pruning.spread import spread
    from opsmith._pruning.trace import parameters_of, trace

    parameters, kept = parameters_of(model)
    for name, attribute in checked_masks("propagate", parameters, masks).items():
        kept[parameters[name]] = kept[parameters[name]] & attribute.mask  # a tied parameter has several names

    found = dict(
        zip(kept, spread(trace(model, list(kept), example_inputs), list(kept.values()), probe), strict=True)
    )
    return {
        name: Attribute(given.bits * found[parameter])
        if isinstance(given := masks.get(name), Attribute)
        else found[parameter].to(parameter.device)
        for name, parameter in parameters.items()
        if name in masks or not found[parameter].all()
    }


def expect_module(function: str, model: object) -> None:
    import torch

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function}: model has type {type(model).__name__}, but must be a torch.nn.Module")


def checked_masks(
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
