"""Autograd functions that an operator applies from inside the dispatcher, under `torch.func` too.

By then `torch.func` has picked one of its levels. So the function records that level alone, as those of
PyTorch's own operators do, and its call of the operator goes on to the levels below.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import _SingleLevelFunction as Function

__all__ = ["Function", "apply", "below"]


def apply(function: Any, *args: Any) -> Any:
    if not torch._C._are_functorch_transforms_active():
        return function.apply(*args)
    with enable_single_level_autograd_function():
        return function.apply(*args)


def below(compute: Callable[..., Any], *args: Any) -> Any:
    """For a forward pass. Applying it turned gradients off, but the lower levels need theirs."""
    if not torch._C._are_functorch_transforms_active():
        return compute(*args)
    with torch.enable_grad(), _set_fwd_grad_enabled(True):
        return compute(*args)
