"""The layers of an optimised model. Each stays an instance of PyTorch's, with its parameters and hooks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from opsmith._epilogue import ACTIVATIONS
from opsmith._pruning.forms import Forms
from opsmith.sparse._attribute import Attribute
from opsmith.sparse._pruned import Pruned, linear


class PrunedLayer(nn.Module):
    weight: Tensor
    attribute: Attribute
    _pruned: Pruned

    @property
    def pruned(self) -> Pruned:
        forms = self._pruned._forms
        if self.weight is forms.weight and forms.weight.device == forms.device:
            return self._pruned
        other: Pruned = self._for_another_weight()
        return other

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _for_another_weight(self) -> Pruned:
        """One that isn't a parameter is only lent, as by `functional_call`."""
        forms = self._pruned._forms
        if self.weight.device != forms.device:
            return self.prepare()
        other = Pruned(forms.with_weight(self.weight))
        if type(self.weight) is nn.Parameter:
            self._pruned = other
        return other

    def prepare(self) -> Pruned:
        self._pruned = Pruned(Forms(self.weight, self.attribute.bits))
        return self._pruned

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_pruned"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.prepare()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kept={self.attribute.mask.float().mean():.1%}"


class Absorbed(nn.Module):
    """Stands where an activation did, and runs it unless the layer before has."""

    def __init__(self, original: nn.Module, activation: str) -> None:
        super().__init__()
        self.original, self.activation, self.training = original, activation, original.training
        self._applied = True

    def hand_to(self, layer: nn.Module) -> str | None:
        """The activation, if the layer is to apply it in this call.

        Training may take another path through the model, and a hook must see what it would have.
        """
        if self.training:
            return None
        applied = not (_has_hooks(layer) or _has_hooks(self) or _has_hooks(self.original))
        if applied != self._applied:  # remembered, since a hook may remove itself before `forward`
            self._applied = applied
        return self.activation if applied else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.training or not self._applied:
            return self.original(*args, **kwargs)
        if not args or not hasattr(args[0], "_opsmith_activated"):
            raise RuntimeError(
                f"sparse.optimize moved this {self.activation} into the pruned layer before it, but its "
                "input isn't that layer's output. Wrap or replace a model's modules before optimizing it"
            )
        return args[0]


def _has_hooks(module: nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


class PrunedLinear(PrunedLayer, nn.Linear):
    follower: Absorbed | None = None  #: not a submodule, since it has its own place in the model

    @property
    def activation(self) -> str | None:
        """The name of one that it has taken over from the module after it."""
        return None if self.follower is None else self.follower.activation

    def forward(self, input: Tensor) -> Tensor:
        activation: Any = None if self.follower is None else self.follower.hand_to(self)
        if input.is_nested:
            result = ACTIVATIONS[activation](nn.Linear.forward(self, input))
        else:
            result = linear(input, self.pruned, self.bias, activation=activation)
        if activation:
            result._opsmith_activated = True  # type: ignore[attr-defined]
        return result

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation}" if self.activation else "")


class PrunedPointwise(PrunedLayer, nn.Conv2d):
    """A 1×1 convolution is a linear layer on each pixel, if its channels are adjacent."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 4 or not input.is_contiguous(memory_format=torch.channels_last):
            return functional.conv2d(input, self.pruned.to_dense().view_as(self.weight), self.bias)
        pixels: Tensor = linear(input.permute(0, 2, 3, 1), self.pruned, self.bias)
        return pixels.permute(0, 3, 1, 2)


def convert(module: nn.Module, attribute: Attribute) -> None:
    """Makes it a pruned layer if there is one for it. A subclass may compute anything, and has none."""
    kind: type[PrunedLayer]
    if type(module) in (nn.Linear, PrunedLinear):
        kind = PrunedLinear
    elif type(module) in (nn.Conv2d, PrunedPointwise) and _is_pointwise(module):
        kind = PrunedPointwise
    else:
        return
    module.__class__ = kind
    assert isinstance(module, PrunedLayer)
    module.attribute = attribute
    module.prepare()


def _is_pointwise(conv: Any) -> bool:
    unpadded = conv.padding in ((0, 0), "valid", "same")
    return bool(conv.kernel_size == conv.stride == (1, 1) and conv.groups == 1 and unpadded)
