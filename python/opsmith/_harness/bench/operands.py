"""Copies a call's arguments to other addresses, so that no call finds its data in the cache."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opsmith._harness.bench.results import Cache
from opsmith._runtime.native import core
from opsmith._spec.case import Arguments
from opsmith.sparse._matrix import Matrix, csr

_MOST_SETS = 256


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Matrix):
        yield from tensors_in(value.values)
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    if isinstance(value, Matrix):  # The pattern stays, with the formats that were prepared from it.
        return value.with_values(map_tensors(function, value.values))
    return function(value) if isinstance(value, torch.Tensor) else value


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())


def storages_of(value: Any) -> dict[int, torch.UntypedStorage]:
    storages = (tensor.untyped_storage() for tensor in tensors_in(value) if _is_plain(tensor))
    return {storage.data_ptr(): storage for storage in storages}


def duplicate(arguments: Arguments) -> Arguments:
    """Puts the same values in new memory, with the same strides, offsets and sharing."""
    copies = {address: storage.clone() for address, storage in storages_of(arguments).items()}

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if not _is_plain(tensor):
            return tensor
        storage = copies[tensor.untyped_storage().data_ptr()]
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return {name: map_tensors(moved, value) for name, value in arguments.items()}


def unprepared(arguments: Arguments) -> Arguments:
    """Makes the sparse matrices anew, so that they have no prepared format."""
    return {
        name: csr(each.indptr, core.Tensor.from_dlpack(each.indices).to(each.device), each.values, each.shape)
        for name, each in arguments.items()
        if isinstance(each, Matrix)
    }


class Operands:
    """Timed calls rotate through these sets. The caller's own tensors are never among them."""

    def __init__(
        self,
        arguments: Arguments,
        device: torch.device,
        touched_bytes: float,
        cold: bool,
        mutated: Sequence[str] = (),
    ) -> None:
        self.original, self.mutated = arguments, mutated
        self.cache: Cache = "warm"
        count = 1
        if cold and (held := sum(storage.nbytes() for storage in storages_of(arguments).values())):
            gpu = torch.cuda.get_device_properties(device)
            wanted = int(2 * gpu.L2_cache_size // max(touched_bytes, 1)) + 1
            count = max(1, min(wanted, _MOST_SETS, gpu.total_memory // 8 // held))
            self.cache = "cold" if count == wanted else "partly cold"
        self.sets = [duplicate(arguments) for _ in range(count)]

    def restore(self, index: int = 0, values: Arguments | None = None) -> None:
        """Undoes what in-place calls did to a set."""
        sets = self.sets[index], self.original if values is None else values
        for copy, original in zip(*(storages_of(each).values() for each in sets), strict=True):
            copy.copy_(original)

    def writes(self) -> int:
        """Grows when a call changes one of the first set's tensors."""
        return sum(tensor._version for tensor in tensors_in(self.sets[0]) if not tensor.is_inference())
