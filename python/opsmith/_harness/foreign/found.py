"""What every format is turned into."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opsmith._runtime.native import core
    from opsmith._spec.discovery import Spec


@dataclass(frozen=True)
class Foreign:
    name: str
    function: Callable[..., Any]
    like: "Spec | core.Operator | Callable[..., Any]"
    examples: Any = None
    compare: Any = None
    library: Path | None = None  #: the binary that holds the function, if it was compiled from C++
