"""Two versions of one source in one process. They define the same names, so they take turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opsmith._jit.load import binary_of
from opsmith._runtime.native import core


class Versions:
    def __init__(self, old: Path, new: Path) -> None:
        self._binaries = {"old": binary_of(old), "new": binary_of(new)}
        self._source = str(new.expanduser().resolve())

    @contextmanager
    def registered(self, version: str) -> Iterator[None]:
        """Both go under the new one's path, so that each replaces the other. The new one stays."""
        core.load_library(self._binaries[version], self._source)
        try:
            yield
        finally:
            if version != "new":
                core.load_library(self._binaries["new"], self._source)

    def selector(self, operator: str) -> str | None:
        """What makes the registered version run: its kernel's name, if the operator is someone else's."""
        found = core.find_operator(operator)
        if found.source == self._source:
            return None
        names = [kernel.name for kernel in found.kernels() if kernel.source == self._source]
        families = {name.partition(".")[0] for name in names}
        others = {
            kernel.name.partition(".")[0] for kernel in found.kernels() if kernel.source != self._source
        }
        if len(names) == 1:
            return names[0]
        if len(families) == 1 and not families & others:
            return families.pop()
        raise ValueError(f"it adds {len(names)} kernels to {operator}: choose one with --kernel")
