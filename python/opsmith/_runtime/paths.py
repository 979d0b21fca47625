"""Where Opsmith keeps what it builds and learns."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`OPSMITH_CACHE`, else opsmith/ in the XDG cache folder. It may not exist yet."""
    if chosen := os.environ.get("OPSMITH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opsmith"


def spec_path(source: str) -> Path:
    return Path(source, "spec.py") if Path(source).is_dir() else Path(source).with_suffix(".py")
