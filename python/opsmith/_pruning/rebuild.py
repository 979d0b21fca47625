"""Taking the masks out of a model, and building them into one."""

import functools
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from opsmith._pruning.copies import deep_copy
from opsmith._pruning.layers import FrozenLayer, PrunedLayer, convert, is_convertible
from opsmith._pruning.masking import Mask, Masked, add_mask, masks_of, remove_masks
from opsmith._pruning.zeros import BY_CHANCE, pruned_zeros
from opsmith.sparse._attribute import Attribute

#: By their parameters' names. A tied parameter may have another under each of its names.
Attributes = dict[str, Attribute]


def attributes_in(model: nn.Module) -> Attributes:
    found: Attributes = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        own = {name: mask.attribute for name, mask in masks_of(module).items() if name in module._parameters}
        own |= {"weight": module.attribute} if isinstance(module, FrozenLayer) else {}
        found |= {_joined(prefix, name): attribute for name, attribute in own.items()}
    return found


def plain_copy(model: nn.Module) -> tuple[nn.Module, Attributes]:
    """A copy with no masks, and the masks that it had: Opsmith's and those of `torch.nn.utils.prune`."""
    twin = deep_copy(model)
    attributes = attributes_in(twin)
    for prefix, module in twin.named_modules(remove_duplicate=False):
        for name, mask in _pytorchs_masks(module).items():
            attributes[_joined(prefix, name)] = Attribute.from_mask(mask)
    for module in twin.modules():
        if isinstance(module, FrozenLayer):
            module._parameters = {"weight": nn.Parameter(module.weight), **module._parameters}
            del module._weight_shape
        if isinstance(module, PrunedLayer):
            del module.attribute, module._pruned
        if isinstance(module, Masked):
            remove_masks(module)
        # `prune.remove` would write zeros into the parameter, which a tied module may read unmasked.
        for name in _pytorchs_masks(module):
            for key, hook in list(module._forward_pre_hooks.items()):
                if isinstance(hook, prune.BasePruningMethod) and hook._tensor_name == name:
                    del module._forward_pre_hooks[key]
            del vars(module)[name], module._buffers[f"{name}_mask"]
            module._parameters[name] = module._parameters.pop(f"{name}_orig")
    return twin, attributes


def names_by_parameter(model: nn.Module) -> dict[Tensor, list[str]]:
    """In the order of `model.parameters()`."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return dict(names)


def with_zeros(model: nn.Module, attributes: Attributes, frozen: bool) -> Attributes:
    """The attributes, with the zeros that pruning has left in a plain model's weights pruned too."""
    found = dict(attributes)
    for parameter, names in names_by_parameter(model).items():
        owners = [_owner(model, name) for name in names]
        # A zero that a parametrisation takes needn't be a zero of the weight that it gives.
        if any(
            isinstance(module, parametrize.ParametrizationList | torch.jit.ScriptModule)
            for module, _ in owners
        ):
            continue
        packed = frozen and all(name == "weight" and is_convertible(module) for module, name in owners)
        for name in names:
            full = torch.tensor(32, dtype=torch.uint8, device="cpu").expand(parameter.shape)
            bits = attributes[name].bits if name in attributes else full
            kept = pruned_zeros(parameter, bits > 0, can_learn=not packed)
            if not kept.all():
                found[name] = Attribute(bits * kept)
    return found


def build_in(model: nn.Module, attributes: Mapping[str, Attribute], frozen: bool) -> None:
    """Masks a plain model's parameters, and converts the layers that then have something to gain."""
    convertible = set(filter(is_convertible, model.modules()))
    layers = {}
    for parameter, names in names_by_parameter(model).items():
        masks = [attributes[name].mask for name in names if name in attributes]
        owns = len(masks) == len(names) and all(torch.equal(mask, masks[0]) for mask in masks[1:])
        for name in attributes.keys() & names:
            attribute, (module, own_name) = attributes[name], _owner(model, name)
            if isinstance(module, torch.jit.ScriptModule):
                raise TypeError(f"{name} is in a TorchScript module, which can't be masked")
            if own_name not in masks_of(module):  # a module may have several names too
                add_mask(module, own_name, Mask(attribute, parameter, owns=owns, frozen=frozen))
            gains = (attribute.bits <= 8).sum() > BY_CHANCE * parameter.numel()
            if own_name == "weight" and module in convertible and gains:
                layers[module] = attribute
    for module, attribute in layers.items():
        convert(module, attribute, frozen)


def load_state(model: nn.Module, state: Mapping[str, Tensor], attributes: Mapping[str, Attribute]) -> None:
    """Into a plain model. A tied parameter takes each element from a name under which it is kept."""
    state = dict(state)
    for parameter, names in names_by_parameter(model).items():
        if len(names) < 2 or not state.keys() >= set(names):
            continue
        kept = {name: attributes[name].mask if name in attributes else torch.tensor(True) for name in names}
        merged = state[names[0]]
        for name in names[1:]:
            merged = state[name].where(kept[name], merged)
        if all(((state[name] == merged) | merged.isnan() | ~kept[name]).all() for name in names):
            state |= dict.fromkeys(names, merged)
        else:  # the saved model didn't tie them
            for module, own_name in (_owner(model, name) for name in names[1:]):
                module._parameters[own_name] = deep_copy(parameter)  # type: ignore[assignment]
    model.load_state_dict(state)


def _pytorchs_masks(module: nn.Module) -> dict[str, Tensor]:
    """One that scales its parameter, with values other than 0 and 1, is left to PyTorch's hook."""
    hooks = (x for x in module._forward_pre_hooks.values() if isinstance(x, prune.BasePruningMethod))
    names = (hook._tensor_name for hook in hooks if f"{hook._tensor_name}_orig" in module._parameters)
    masks = {name: getattr(module, f"{name}_mask") for name in names}
    return {name: mask for name, mask in masks.items() if ((mask == 0) | (mask == 1)).all()}


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    *path, own_name = name.split(".")
    return functools.reduce(getattr, path, model), own_name


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
