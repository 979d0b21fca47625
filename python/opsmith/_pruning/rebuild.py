"""A copy of a model with its pruning built in."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from opsmith._pruning.absorbing import release
from opsmith._pruning.layers import PrunedLayer, convert
from opsmith.sparse._attribute import Attribute

_BY_CHANCE = 0.01  # a dense weight may have this share of zeros, and a pattern for it would only cost memory


def plain_copy(model: nn.Module) -> nn.Module:
    """With PyTorch's own layers, and with zeros in place of the masks of `torch.nn.utils.prune`."""
    # Its hooks leave results of autograd in the modules, and those refuse to be copied.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = {id(x): x.detach().clone() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    twin = copy.deepcopy(model, computed)
    release(twin)
    for module in twin.modules():
        if isinstance(module, PrunedLayer):
            del module.attribute, module._pruned
            module.__class__ = type(module).__bases__[-1]
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(module, hook._tensor_name)
    return twin


def attributes_in(model: nn.Module) -> dict[str, Attribute]:
    """Those of its pruned layers, by their weights' names."""
    layers = model.named_modules(remove_duplicate=False)
    return {f"{name}.weight".lstrip("."): x.attribute for name, x in layers if isinstance(x, PrunedLayer)}


def build_in(model: nn.Module, attributes: Mapping[str, Attribute]) -> None:
    """Zeroes what is pruned, and converts the layers that then have something to gain."""
    for name, attribute in attributes.items():
        parameter = model.get_parameter(name)
        with torch.no_grad():
            parameter.masked_fill_(~attribute.mask.to(parameter.device), 0)
        owner, _, own_name = name.rpartition(".")
        if own_name == "weight" and (attribute.bits <= 8).sum() > _BY_CHANCE * parameter.numel():
            convert(model.get_submodule(owner), attribute)
