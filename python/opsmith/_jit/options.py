"""The options of a build, as the commands pass them on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class BuildOptions:
    """`opsmith.load` documents the fields."""

    defines: Mapping[str, object] = field(default_factory=dict)
    include_paths: Sequence[str] = ()
    nvcc_flags: Sequence[str] = ()
    cxx_flags: Sequence[str] = ()
    link_flags: Sequence[str] = ()

    def __bool__(self) -> bool:
        return any(self.keywords().values())

    def keywords(self) -> dict[str, Any]:
        return dict(vars(self))

    def words(self) -> list[str]:
        """Returns the options as a command line gives them."""
        return [
            *(f"-D{name}" if value is None else f"-D{name}={value}" for name, value in self.defines.items()),
            *(f"-I{folder}" for folder in self.include_paths),
            *(f"--nvcc-flag={flag}" for flag in self.nvcc_flags),
            *(f"--cxx-flag={flag}" for flag in self.cxx_flags),
            *(f"--link-flag={flag}" for flag in self.link_flags),
        ]

    def expect_none(self, target: object) -> None:
        if self:
            raise ValueError(f"{self.words()[0]} is for a source to compile, but the target is {target}")
