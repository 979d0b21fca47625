"""Exports and merges the tuning store as one file, with a line for each result."""

import json
import os
from pathlib import Path

from opsmith._runtime import files
from opsmith._runtime.native import core
from opsmith._runtime.outputs import Output

_LIMIT = 256 << 20
_FORMAT = 1
_FIELDS = {"format", "problem", "ranking", "checksum"}


def output(path: Path) -> Output:
    return Output(path, "an exported tuning store", _is_export)


def write(export: Output) -> int | None:
    """Gives the number of results, or None if there are none and the file already has some."""
    lines = core.export_store()
    if not lines and export.has_content:
        return None
    export.write(lines)
    return lines.count(b"\n")


def merge(path: Path) -> dict[str, object]:
    added, kept, unusable = core.merge_into_store(_read(path).encode(), os.fsencode(path))
    return {"file": str(path), "added": added, "kept": kept, "unusable": unusable}


def _read(path: Path) -> str:
    remedy = "split it between lines, and merge each part"
    return files.decode(files.read_bytes(path, _LIMIT, remedy=remedy))


def _is_export(path: Path) -> bool:
    """Every line counts, since a log may begin or end with an export."""
    results = (json.loads(line) for line in _read(path).split("\n") if line.strip())
    return all(
        isinstance(each, dict) and each.keys() >= _FIELDS and each["format"] == _FORMAT for each in results
    )
