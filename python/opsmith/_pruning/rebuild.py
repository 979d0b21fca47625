"""Taking the masks out of a model, and building them into one."""

import difflib
import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.pruning.sparsifier.utils import FakeSparsity
from torch.nn.utils import parametrize, prune

from opsmith._pruning.copies import deep_copy
from opsmith._pruning.layers import FrozenLayer, PrunedLayer, convert, is_convertible
from opsmith._pruning.masking import Mask, Masked, add_mask, masks_of, remove_masks
from opsmith._pruning.zeros import BY_CHANCE, pruned_zeros
from opsmith.sparse._attribute import Attribute, as_attribute

#: By their parameters' names. A tied parameter may have another under each of its names.
Attributes = dict[str, Attribute]


def attributes_in(model: nn.Module) -> Attributes:
    found: Attributes = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        names = {x: name for name, x in module.named_parameters()} if masks_of(module) else {}
        own = {}
        for name, mask in masks_of(module).items():
            if name in module._parameters or f"{name}_orig" in module._parameters:
                own[name] = mask.attribute
            elif mask.parameter in names:  # a parametrisation has taken it
                own[names[mask.parameter]] = mask.attribute
        own |= {"weight": module.attribute} if isinstance(module, FrozenLayer) else {}
        found |= {_joined(prefix, name): attribute for name, attribute in own.items()}
    return found


def plain_copy(model: nn.Module) -> tuple[nn.Module, Attributes]:
    """A copy with no masks, and the masks that it had: Opsmith's and PyTorch's."""
    twin = deep_copy(model)
    attributes = attributes_in(twin)
    for prefix, module in twin.named_modules(remove_duplicate=False):
        for name, mask in (_pytorchs_masks(module) | _sparsifier_masks(module)).items():
            full = _joined(prefix, name)
            original = _joined(prefix, f"parametrizations.{name}.original")
            earlier = attributes.pop(original, attributes.get(full))
            attribute = Attribute.from_mask(mask)
            attributes[full] = attribute if earlier is None else Attribute(earlier.bits * attribute.mask)
    for module in list(twin.modules()):
        # `remove_parametrizations` would change the class, which the copy shares with the original.
        if names := _sparsifier_masks(module):
            chains = module._modules.pop("parametrizations")
            module._parameters = {name: chains[name].original for name in names} | module._parameters  # type: ignore[index]
            module.__class__ = type(module).__bases__[0]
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


def with_masks(
    function: str, model: nn.Module, attributes: Attributes, masks: Mapping[str, Any]
) -> Attributes:
    """Adds a caller's masks to the attributes. A tied parameter's mask holds under all of its names."""
    if not isinstance(masks, Mapping):
        raise TypeError(f"{function}: masks has type {type(masks).__name__}, but must be a dict")
    parameters, names = dict(model.named_parameters(remove_duplicate=False)), names_by_parameter(model)
    joined = dict(attributes)
    for name, mask in masks.items():
        if name not in parameters:
            close = difflib.get_close_matches(str(name), parameters, n=1)
            hint = f": did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"{function}: masks has {name!r}, which isn't a parameter of the model{hint}")
        given = as_attribute(mask, f"{function}: the mask of {name}")
        if given.shape != parameters[name].shape:
            raise ValueError(
                f"{function}: the mask of {name} has shape {list(given.shape)}, but the parameter "
                f"has shape {list(parameters[name].shape)}"
            )
        for each in names[parameters[name]]:
            earlier = joined.get(each, given)
            # A plain mask says nothing of widths.
            widths, other = (given, earlier) if isinstance(mask, Attribute) else (earlier, given)
            joined[each] = Attribute(widths.bits * other.mask)
    return joined


def with_zeros(model: nn.Module, attributes: Attributes, frozen: bool) -> Attributes:
    """The attributes, with the zeros that pruning has left in a plain model's weights pruned too."""
    found = dict(attributes)
    for parameter, names in names_by_parameter(model).items():
        owners = [_owner(model, name) for name in names]
        # A zero that a parametrisation takes needn't be a zero of the weight that it gives.
        if any(isinstance(x, parametrize.ParametrizationList | torch.jit.ScriptModule) for x, _ in owners):
            continue
        packed = frozen and all(name == "weight" and is_convertible(module) for module, name in owners)
        is_table = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module, _ in owners)
        for name in names:
            full = torch.tensor(32, dtype=torch.uint8, device="cpu").expand(parameter.shape)
            bits = attributes[name].bits if name in attributes else full
            kept = pruned_zeros(parameter, bits > 0, can_learn=not packed, is_table=is_table)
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


def without_pytorchs_masks(model: nn.Module) -> tuple[nn.Module, Attributes]:
    """A model whose state has the plain names, and its masks. It is a copy only where that is needed."""
    if any(_pytorchs_masks(module) or _sparsifier_masks(module) for module in model.modules()):
        return plain_copy(model)
    return model, attributes_in(model)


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
    # An optimiser's state goes by the order of the parameters, which PyTorch's pruning changes.
    places = {name: place for place, name in enumerate(state)}
    for prefix, module in model.named_modules():
        for name in sorted(module._parameters, key=lambda name: places.get(_joined(prefix, name), 0)):
            module._parameters[name] = module._parameters.pop(name)


def _pytorchs_masks(module: nn.Module) -> dict[str, Tensor]:
    """One that scales its parameter, with values other than 0 and 1, is left to PyTorch's hook."""
    hooks = (x for x in module._forward_pre_hooks.values() if isinstance(x, prune.BasePruningMethod))
    names = (hook._tensor_name for hook in hooks if f"{hook._tensor_name}_orig" in module._parameters)
    masks = {name: getattr(module, f"{name}_mask") for name in names}
    return {name: mask for name, mask in masks.items() if ((mask == 0) | (mask == 1)).all()}


def _sparsifier_masks(module: nn.Module) -> dict[str, Tensor]:
    """Those of `torch.ao.pruning`, if they are the module's only parametrisations."""
    chains: Any = module._modules.get("parametrizations") or {}
    if not all(len(chain) == 1 and type(chain[0]) is FakeSparsity for chain in chains.values()):
        return {}
    masks = {name: chain[0].mask for name, chain in chains.items()}
    return masks if all(((mask == 0) | (mask == 1)).all() for mask in masks.values()) else {}


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    *path, own_name = name.split(".")
    return functools.reduce(getattr, path, model), own_name


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
