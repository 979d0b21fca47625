"""The functions on whole pruned models. Each imports PyTorch, and `_pruning`, only when it is called."""

import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, TypeVar, cast

from opsmith._runtime.modes import tuning
from opsmith.sparse._attribute import Attribute

if TYPE_CHECKING:
    import torch

Model = TypeVar("Model", bound="torch.nn.Module")


def propagate(
    model: "torch.nn.Module", example_inputs: Any, masks: Mapping[str, Any], *, probe: bool = False
) -> dict[str, Any]:
    """The masks, with every further weight pruned that can no longer affect the masked model's output.

    `masks` goes from parameters' names to masks, which are True where a weight is kept, or to Attributes. The
    result has those names, in the same form, and any other parameter that gets pruned.

    Nothing propagates through an operator that has no rule, unless `probe` has it tried on random inputs.
    """
    _expect_module("propagate", model)
    from opsmith._pruning.propagation import propagated
    from opsmith._pruning.rebuild import plain_copy, with_masks

    twin, attributes = plain_copy(model)
    attributes = propagated(twin, example_inputs, with_masks("propagate", twin, attributes, masks), probe)
    return {
        name: attribute
        if isinstance(masks.get(name), Attribute)
        else attribute.mask.to(twin.get_parameter(name).device)
        for name, attribute in attributes.items()
    }


def optimize(
    model: Model,
    example_inputs: Any,
    masks: Mapping[str, Any] | None = None,
    *,
    frozen: bool = False,
    tune: bool = True,
    probe: bool = False,
) -> Model:
    """A copy of the masked model, whose linear layers and 1×1 convolutions skip what is pruned.

    Pruned are what `masks` and `torch.nn.utils.prune` mask, the zeros that pruning has left in weights, and
    whatever `propagate` then finds. With `frozen`, those layers hold only packed values, and don't learn.
    With `tune`, each layer's decompositions are raced on the example.
    """
    _expect_module("optimize", model)
    import torch

    from opsmith._pruning.copies import dry_run
    from opsmith._pruning.propagation import propagated
    from opsmith._pruning.rebuild import build_in, plain_copy, with_masks, with_zeros
    from opsmith._pruning.trace import TraceError

    with torch.inference_mode(False):  # or the copy could never be trained
        twin, attributes = plain_copy(model)
        attributes = with_masks("optimize", twin, attributes, {} if masks is None else masks)
        attributes, has_run = with_zeros(twin, attributes, frozen), False
        if attributes:
            with suppress(TraceError):
                attributes, has_run = propagated(twin, example_inputs, attributes, probe), True
        build_in(twin, attributes, frozen)
        if tune or not has_run:  # which tells a model that can't be traced from an example that is wrong
            with dry_run(twin, example_inputs) as (run, args, kwargs), tuning() if tune else nullcontext():
                try:
                    run(*args, **kwargs)
                except Exception as error:
                    cause = f"{type(error).__name__}: {error}"
                    raise ValueError(f"optimize: the model fails on example_inputs: {cause}") from error
    return cast(Model, twin)


def save_model(model: "torch.nn.Module", path: str | os.PathLike[str]) -> None:
    """Writes the state of a model that `optimize` gave, without its pruned weights and without pickle."""
    _expect_module("save_model", model)
    from opsmith._pruning import archive
    from opsmith._pruning.rebuild import without_pytorchs_masks

    model, attributes = without_pytorchs_masks(model)
    archive.write(path, model.state_dict(), attributes)


def load_model(model: Model, path: str | os.PathLike[str], *, frozen: bool = False) -> Model:
    """A copy of `model`, on its devices and in its dtypes, with the file's state and masks.

    With `frozen`, its pruned layers hold only packed values, and don't learn.
    """
    _expect_module("load_model", model)
    import torch

    from opsmith._pruning import archive
    from opsmith._pruning.rebuild import build_in, load_state, plain_copy

    with torch.inference_mode(False):
        twin, _ = plain_copy(model)
        state, attributes = archive.read(path, twin.state_dict(keep_vars=True))
        load_state(twin, state, attributes)
        build_in(twin, attributes, frozen)
    return cast(Model, twin)


def _expect_module(function: str, model: object) -> None:
    import torch

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function}: model has type {type(model).__name__}, but must be a torch.nn.Module")
