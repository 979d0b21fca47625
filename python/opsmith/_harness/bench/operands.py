"""Copies of a call's arguments at other addresses, so that no call finds its data in the cache."""

from collections.abc import Iterator
from typing import Any

import torch

from opsmith._harness.bench.results import Cache
from opsmith._runtime.native import core
from opsmith.sparse._matrix import Matrix, csr

Arguments = dict[str, Any]

_MOST_SETS = 256


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Matrix):
        yield from tensors_in(value.values)
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def _is_plain(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_conj() or value.is_neg())
    )


def storages_of(value: Any) -> dict[int, torch.UntypedStorage]:
    storages = (tensor.untyped_storage() for tensor in tensors_in(value) if _is_plain(tensor))
    return {storage.data_ptr(): storage for storage in storages}


def duplicate(arguments: Arguments) -> Arguments:
    """The same values in new memory, with the same strides, offsets and sharing."""
    copies = {address: storage.clone() for address, storage in storages_of(arguments).items()}

    def moved(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(moved, value))
        if isinstance(value, Matrix):  # the pattern stays, with what was prepared from it
            return value.with_values(moved(value.values))
        if not _is_plain(value):
            return value
        storage = copies[value.untyped_storage().data_ptr()]
        return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())

    return {name: moved(value) for name, value in arguments.items()}


def unprepared(arguments: Arguments) -> Arguments:
    """Its sparse matrices, validated afresh and with no format."""
    return {
        name: csr(each.indptr, core.Tensor.from_dlpack(each.indices).to(each.device), each.values, each.shape)
        for name, each in arguments.items()
        if isinstance(each, Matrix)
    }


class Operands:
    """The sets that timed calls rotate through. The caller's own tensors are never among them."""

    def __init__(self, arguments: Arguments, device: torch.device, touched_bytes: float, cold: bool) -> None:
        self.original = arguments
        self.cache: Cache = "warm"
        count = 1
        if cold and (held := sum(storage.nbytes() for storage in storages_of(arguments).values())):
            gpu = torch.cuda.get_device_properties(device)
            wanted = int(2 * gpu.L2_cache_size // max(touched_bytes, 1)) + 1
            count = max(1, min(wanted, _MOST_SETS, gpu.total_memory // 8 // held))
            self.cache = "cold" if count == wanted else "partly cold"
        self.sets = [duplicate(arguments) for _ in range(count)]

    def restore_first(self) -> None:
        """Undoes what in-place calls did to the set whose results are checked."""
        pairs = zip(storages_of(self.sets[0]).values(), storages_of(self.original).values(), strict=True)
        for copy, original in pairs:
            copy.copy_(original)

    def writes(self) -> int:
        """Grows when a call changes one of the first set's tensors."""
        return sum(tensor._version for tensor in tensors_in(self.sets[0]) if not tensor.is_inference())
