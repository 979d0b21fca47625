"""The layers that skip their pruned weights. Each stays an instance of PyTorch's, with its hooks."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from opsmith._ops.pruned.api import linear
from opsmith._pruning.masking import Masked
from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.imports import when_imported
from opsmith._torch import compat
from opsmith.sparse._attribute import Attribute
from opsmith.sparse._matrix import DTYPES
from opsmith.sparse._pruned import Pruned, pruned


class PrunedLayer(Masked):
    attribute: Attribute
    _pruned: Pruned

    @property
    def pruned(self) -> Pruned:
        # The kernels apply the mask themselves, which spares the pass that reading `self.weight` makes.
        weight = self._parameters.get("weight")
        return self._pruned.with_weight(self.weight if weight is None else weight)

    def _is_parametrized(self) -> bool:
        """A parametrisation that is added later, such as an adapter, may fill in the pruned elements."""
        return "parametrizations" in self._modules and "weight" in self._modules["parametrizations"]  # type: ignore[operator]

    def prepare(self, weight: Tensor) -> None:
        matrix = pruned(weight.detach().flatten(1), Attribute(self.attribute.bits.flatten(1)))
        self._pruned = matrix.with_weight(weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        weight = self._parameters.get("weight")
        # Now, since a trace or a graph capture can't prepare the mask for another device.
        if weight is not None and not weight.is_meta:
            self._pruned = self.pruned
            _ = self._pruned.nnz
        return self

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kept={self.attribute.mask.float().mean():.1%}"


class PrunedLinear(PrunedLayer, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested or self._is_parametrized():
            return nn.Linear.forward(self, input)
        return linear(input, self.pruned, self.bias)


class PrunedPointwise(PrunedLayer, nn.Conv2d):
    """A 1×1 convolution is a linear layer on each pixel, if its channels are adjacent."""

    def forward(self, input: Tensor) -> Tensor:
        channels_last = input.dim() == 4 and input.permute(0, 2, 3, 1).is_contiguous()
        if not channels_last or self._is_parametrized():
            return functional.conv2d(input, self.weight, self.bias)
        pixels: Tensor = linear(input.permute(0, 2, 3, 1), self.pruned, self.bias)
        return pixels.permute(0, 3, 1, 2)


class FrozenLayer(PrunedLayer):
    """It has no dense weight. Reading `weight` unpacks one, and assigning to it packs another."""

    _weight_shape: tuple[int, ...]

    @property
    def pruned(self) -> Pruned:
        return self._pruned

    @property
    def weight(self) -> Tensor:
        return self._pruned.to_dense().view(self._weight_shape)

    def prepare(self, weight: Tensor) -> None:
        super().prepare(weight)
        self._pruned, self._weight_shape = self._pruned.frozen(), tuple(weight.shape)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.prepare(value)
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        like = fn(torch.empty(0, dtype=self._pruned.dtype, device=self._pruned.device))
        self._pruned = self._pruned.to(like.device, like.dtype)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """The weight is a parameter for that long, so that PyTorch checks and loads it."""
        before, loaded = self._pruned, nn.Parameter(self.weight, requires_grad=False)
        self._parameters["weight"] = loaded
        try:
            super()._load_from_state_dict(state_dict, prefix, *args)
        finally:
            del self._parameters["weight"]
        if self._pruned is before and prefix + "weight" in state_dict:  # unless `assign=True` has packed it
            self.prepare(loaded)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, frozen=True"


class FrozenLinear(FrozenLayer, PrunedLinear):  # type: ignore[override]
    pass


class FrozenPointwise(FrozenLayer, PrunedPointwise):  # type: ignore[override]
    pass


def is_convertible(module: nn.Module) -> bool:
    """A subclass may compute anything, so it isn't."""
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter or dtype_name(weight.dtype) not in DTYPES:
        return False
    if type(module) is nn.Conv2d:
        unpadded = module.padding in ((0, 0), "valid", "same")
        return module.kernel_size == module.stride == (1, 1) and module.groups == 1 and unpadded
    return type(module) is nn.Linear


def convert(module: Any, attribute: Attribute, frozen: bool) -> None:
    """For a module that was convertible before it was given its masks."""
    weight = module._parameters["weight"]
    if frozen:
        module._pruning_masks.pop("weight").attach(None)
        del module._parameters["weight"]
    if isinstance(module, nn.Linear):
        module.__class__ = FrozenLinear if frozen else PrunedLinear
    else:
        module.__class__ = FrozenPointwise if frozen else PrunedPointwise
    module.attribute = attribute
    module.prepare(weight)


def _register_fusion() -> None:
    from opsmith._pruning import fusion

    fusion.register()


when_imported(compat.INDUCTOR_PASSES, _register_fusion)
