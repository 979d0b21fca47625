"""The layers of an optimised model. Each stays an instance of PyTorch's, with its parameters and hooks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from opsmith._matmul import Activation
from opsmith._native import core
from opsmith._pruning.forms import Forms
from opsmith._pruning.sums import Sums, sums_for
from opsmith._torch.handover import is_plain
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

    def __init__(self, original: nn.Module, activation: Activation, in_place: bool) -> None:
        super().__init__()
        self.original, self.activation, self.in_place = original, activation, in_place
        self.training = original.training

    def may_be_skipped(self) -> bool:
        """In training it may compute something else, and a hook must see what it would have."""
        return not (self.training or _has_hooks(self) or _has_hooks(self.original))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        sums = args[0] if len(args) == 1 and not kwargs else None
        if not isinstance(sums, Sums) or sums.reader is not self or sums.activated is None:
            return self.original(*args, **kwargs)
        activated, sums.activated = sums.activated, None
        if self.in_place:
            sums.value = activated
        return activated


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def _may_defer(inputs: Sequence[Tensor | None]) -> bool:
    """Autograd and PyTorch's other tracers go round `Sums`."""
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    in_custom_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return not (in_custom_function or core.is_traced()) and all(x is None or is_plain(x) for x in inputs)


class PrunedLinear(PrunedLayer, nn.Linear):
    follower: Absorbed | None = None  #: not a submodule, since it has its own place in the model

    @property
    def activation(self) -> str | None:
        """The name of one that it has taken over from the module after it."""
        return None if self.follower is None else self.follower.activation

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return nn.Linear.forward(self, input)
        pruned, bias, follower = self.pruned, self.bias, self.follower
        inputs = input, self.weight, bias
        if follower is None or not follower.may_be_skipped() or _has_hooks(self) or not _may_defer(inputs):
            return linear(input, pruned, bias)
        activated = linear(input, pruned, bias, activation=follower.activation)
        return sums_for(follower, activated, partial(linear, input, pruned, bias), inputs)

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
