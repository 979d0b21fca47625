"""From a pruned model to one that gains from it, and that model's file."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from opsmith._modes import tuning
from opsmith.sparse._attribute import Attribute
from opsmith.sparse._propagate import checked_masks, expect_module, propagate

if TYPE_CHECKING:
    import torch

Model = TypeVar("Model", bound="torch.nn.Module")


def optimize(
    model: Model,
    example_inputs: Any,
    masks: Mapping[str, Any] | None = None,
    *,
    tune: bool = True,
    probe: bool = False,
) -> Model:
    """A copy of the masked model, whose linear layers and 1×1 convolutions skip what is pruned.

    Pruned are the zeros of its parameters, what `torch.nn.utils.prune` masks, what `masks` does, and whatever
    `propagate` then finds. With `tune`, each layer's decompositions are raced on the example.
    """
    from opsmith._pruning.absorbing import absorb, find_pairs
    from opsmith._pruning.rebuild import attributes_in, build_in, plain_copy
    from opsmith._pruning.trace import run_aside

    expect_module("optimize", model)
    twin = plain_copy(model)
    parameters = dict(twin.named_parameters(remove_duplicate=False))
    widths = attributes_in(model) | checked_masks("optimize", parameters, {} if masks is None else masks)
    start = {
        name: Attribute((x.detach().cpu() != 0).byte() * (widths[name].bits if name in widths else 32))
        for name, x in parameters.items()
        if x.is_floating_point()
    }
    attributes = propagate(twin, example_inputs, start, probe=probe)
    pairs = find_pairs(twin, example_inputs)
    build_in(twin, attributes)
    absorb(twin, pairs)
    if tune:
        with tuning():
            run_aside(twin, example_inputs)
    return cast(Model, twin)


def save_model(model: "torch.nn.Module", path: str | os.PathLike[str]) -> None:
    """Writes the state of a model that `optimize` gave, without its pruned weights and without pickle."""
    from opsmith._pruning import archive
    from opsmith._pruning.absorbing import pairs_in
    from opsmith._pruning.rebuild import attributes_in

    expect_module("save_model", model)
    archive.write(path, model.state_dict(), attributes_in(model), pairs_in(model))


def load_model(model: Model, path: str | os.PathLike[str]) -> Model:
    """A copy of `model`, on its devices and in its dtypes, with the file's state and pruned layers."""
    from opsmith._pruning import archive
    from opsmith._pruning.absorbing import absorb
    from opsmith._pruning.rebuild import build_in, plain_copy

    expect_module("load_model", model)
    twin = plain_copy(model)
    state, attributes, pairs = archive.read(path, twin.state_dict(keep_vars=True))
    twin.load_state_dict(state)
    build_in(twin, attributes)
    try:
        absorb(twin, pairs)
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    return cast(Model, twin)
