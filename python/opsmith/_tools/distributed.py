"""Shares work among the ranks that `torchrun` started. Without it, there is one rank."""

import datetime
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from opsmith._runtime.machine import device_of
from opsmith._runtime.native import core

Item = TypeVar("Item")

# A rank that is done waits for the slowest. If one dies instead, torchrun ends the rest.
_PATIENCE = datetime.timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def device(self, wanted: str | None) -> str:
        """Unless a GPU is named, each rank of a machine takes its own."""
        device = device_of(wanted)
        if self.size == 1 or device == "cpu":
            return device
        usable = len(core.gpus()) if wanted in (None, "cuda") else 1
        if (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > usable:
            warnings.warn(f"{ranks} ranks share {usable} GPU(s), which disturbs their timings", stacklevel=1)
        return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % usable}" if usable > 1 else device

    def gather(self, shares: Sequence[Item]) -> list[Item]:
        """Undoes `share`, on every rank."""
        parts = self._all_gather(list(shares))
        return [parts[index % self.size][index // self.size] for index in range(sum(map(len, parts)))]

    def merge_stores(self) -> None:
        """Gives each machine's store what the others hold."""
        if self.size > 1:
            for rank, lines in enumerate(self._all_gather(core.export_store())):
                if rank != self.rank:
                    core.merge_into_store(lines, f"the store of rank {rank}".encode())

    def _all_gather(self, value: Item) -> list[Item]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            import torch.distributed

            torch.distributed.all_gather_object(values, value)
        return values


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    import torch.distributed

    torch.distributed.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
    finally:
        torch.distributed.destroy_process_group()
