"""Passes leave their statistics on the device. Many are queued, and the first read fetches them all."""

from collections.abc import Callable
from typing import Any

import torch

_PAGE = 512  # figures

#: Gives a pass's figures, waiting for the device if they aren't here yet.
Pending = Callable[[], list[float]]


class _Page:
    def __init__(self, device: str) -> None:
        self.tensor = torch.zeros(_PAGE, dtype=torch.float64, device=device)
        self.used = 0
        self._fetched: list[float] = []

    def read(self, start: int, end: int) -> list[float]:
        if len(self._fetched) < end:
            self._fetched = self.tensor[: self.used].tolist()
        return self._fetched[start:end]


class Statistics:
    def __init__(self, device: str) -> None:
        self._device = device
        self._page: _Page | None = None

    def queue(self, measure: Callable[..., None], count: int, *arguments: Any) -> Pending:
        """Runs one of the engine's passes, which leaves `count` figures."""
        if self._page is None or self._page.used + count > _PAGE:
            self._page = _Page(self._device)
        page, start = self._page, self._page.used
        measure(page.tensor, start, *arguments)
        page.used += count
        return lambda: page.read(start, start + count)

    def wait(self) -> None:
        """Waits for every pass so far, and so for all the work before them."""
        if self._page:
            self._page.read(0, self._page.used)
