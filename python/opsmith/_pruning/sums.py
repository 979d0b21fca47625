"""What a layer returns when its kernel has applied the next module's activation too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


class Sums(Tensor):
    """The layer's own output, which is computed only if something other than that module reads it."""

    reader: nn.Module
    activated: Tensor | None  #: the reader's result, until that is taken or the sums may have changed
    value: Tensor | None
    compute: Callable[[], Tensor]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        args, kwargs = tree_map_only(Sums, _read, (args, kwargs or {}))
        return func(*args, **kwargs or {})


def sums_for(
    reader: nn.Module, activated: Tensor, layer: Callable[[], Tensor], inputs: Sequence[Tensor | None]
) -> Sums:
    """`layer` computes them from `inputs`."""
    if torch.compiler.is_compiling():  # the compiler drops what nothing reads
        value = layer()
        sums = value.as_subclass(Sums)
        sums.value = value
    else:  # with no memory, so that code which goes round `__torch_function__` fails
        sums = torch.empty(activated.shape, dtype=activated.dtype, device="meta").as_subclass(Sums)
        sums.value, sums.compute = None, _as_of_now(layer, inputs, activated.device.type)
    sums.reader, sums.activated = reader, activated
    return sums


def _read(sums: Sums) -> Tensor:
    if sums.value is None:
        sums.value = sums.compute()
    sums.activated = None
    return sums.value


def _as_of_now(
    layer: Callable[[], Tensor], inputs: Sequence[Tensor | None], device: str
) -> Callable[[], Tensor]:
    versions = _versions_of(inputs)
    dtype, autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def compute() -> Tensor:
        if _versions_of(inputs) != versions:
            raise RuntimeError(
                "this pruned layer's output can't be computed, since its input or parameters have been "
                "changed in place. Give sparse.optimize an example that reads it"
            )
        with torch.no_grad(), torch.autocast(device, dtype, autocast):
            return layer()

    return compute


def _versions_of(tensors: Sequence[Tensor | None]) -> list[int]:
    return [x._version for x in tensors if x is not None and not x.is_inference()]
