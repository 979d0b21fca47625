"""Reads and writes records as JSON, and keeps one on disk while it is measured."""

import contextlib
import dataclasses
import datetime
import importlib.metadata
import json
import os
import platform
import subprocess
import time
import types
import typing
from pathlib import Path
from typing import Any

from opsmith._harness.bench.results import Record
from opsmith._runtime import files, machine
from opsmith._runtime.native import core
from opsmith._runtime.outputs import Output

VERSION = 1
#: These fields are written even if they are empty, since they have no default.
_ALWAYS = ("group", "name", "machine", "settings")
#: A long record is saved less often, so that saving takes at most about this share of the run.
_SHARE_OF_TIME = 0.05


def describe_machine(gpu_index: int | None) -> dict[str, str]:
    on_gpu = gpu_index is not None
    libraries = {each.name: each.version for each in machine.libraries() if each.version} if on_gpu else {}
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "commit": _commit(),
        "device": f"{platform.machine()} CPU" if gpu_index is None else core.gpus()[gpu_index]["name"],
        **{package: importlib.metadata.version(package) for package in ("opsmith", "torch")},
        **libraries,
    }


def _commit() -> str:
    if given := os.environ.get("OPSMITH_COMMIT"):
        return given
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def to_json(record: Record) -> str:
    """Each case takes one line, so that records can be searched and compared as text."""

    def dumps(value: object) -> str:
        return json.dumps(_trimmed(value), separators=(",", ":"), allow_nan=False)

    head = dumps({"version": VERSION, **dataclasses.asdict(dataclasses.replace(record, races=[]))})
    races = ",\n".join(dumps(dataclasses.asdict(race)) for race in record.races)
    return f'{head.removesuffix("}")},"races":[\n{races}\n]}}\n'


def _trimmed(value: Any) -> Any:
    if isinstance(value, dict):
        kept = (key for key, item in value.items() if item not in (None, [], {}, "") or key in _ALWAYS)
        return {key: _trimmed(value[key]) for key in kept}
    if isinstance(value, list):
        return [_trimmed(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def read(path: Path) -> Record:
    text = files.read_text(path)
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict) or "version" not in fields:
            raise ValueError("it has no version")
        if fields["version"] != VERSION:
            raise ValueError(
                f"its version is {fields['version']!r}, but this Opsmith reads version {VERSION}"
            )
        record: Record = _typed(fields, Record, "record")
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a benchmark record that can be read: {error}") from None
    return record


def _typed(value: Any, kind: Any, place: str) -> Any:
    """Converts JSON's value to the annotated type. Fields that a later Opsmith added are ignored."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        known = {field.name: field.type for field in dataclasses.fields(kind) if field.name in value}
        return kind(**{name: _typed(value[name], part, f"{place}.{name}") for name, part in known.items()})
    if origin is list and isinstance(value, list):
        return [_typed(item, parts[0], f"{place}[{index}]") for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _typed(item, parts[1], f"{place}.{key}") for key, item in value.items()}
    if origin is typing.Literal and value in parts:
        return value
    allowed = parts if origin is types.UnionType else (kind,)
    if float in allowed and type(value) in (int, float):
        if 0 <= value < float("inf"):
            return value
    elif type(value) in allowed:
        return value
    raise ValueError(f"{place} can't be {value!r}")


class Recorder:
    """A run that is cut short keeps what it measured, but only a finished one replaces an earlier record."""

    def __init__(self, path: Path) -> None:
        self.output = _output(path)
        self._unfinished: Output | None = self.output
        self._next_save = 0.0
        if self.output.has_content:
            self._unfinished = None
            with contextlib.suppress(OSError, ValueError):  # The run can do without it.
                self._unfinished = _output(path.with_name(f"{path.stem}.partial.json"))

    def update(self, record: Record) -> None:
        if (start := time.monotonic()) >= self._next_save and not self.output.is_stream:
            self.save_unfinished(record)
            self._next_save = start + (time.monotonic() - start) / _SHARE_OF_TIME

    def save_unfinished(self, record: Record) -> Path | None:
        if not self._unfinished or not _has_times(record):
            return None
        self._unfinished.write_text(to_json(record))
        return self._unfinished.path

    def finish(self, record: Record) -> bool:
        """Returns False if nothing was timed, and so an earlier record stays."""
        if self.output.has_content and not _has_times(record):
            return False
        self.output.write_text(to_json(record))
        if self._unfinished and self._unfinished is not self.output and self._next_save:
            self._unfinished.path.unlink(missing_ok=True)
        return True


def _output(path: Path) -> Output:
    return Output(path, "a benchmark record", read)


def _has_times(record: Record) -> bool:
    return any(timing.seconds is not None for race in record.races for timing in race.timings)
