"""Reading a workload file, which docs/formats.md describes."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opsmith._harness.workloads.entry import (
    LAYOUTS,
    Dims,
    Entry,
    Operand,
    Option,
    SparseOperand,
    Workloads,
    dense_strides,
)
from opsmith._runtime import files
from opsmith._runtime.native import core

VERSION = 1

#: Release 0.1.0 recorded a layer that saves its sums as one of these operators.
_SAVED_BY_FORMER_OPERATORS = {"_linear_training": ["sums"], "_gated_linear_training": ["sums", "up_sums"]}


def read(path: str | os.PathLike[str]) -> Workloads:
    """Raises ValueError, naming the place, for whatever it doesn't understand. Operators needn't exist."""
    text = files.read_text(Path(path))
    with _at(os.fspath(path)):
        document = tomllib.loads(text)
        if "version" not in document:
            raise ValueError(f"it has no version: a workload file begins with `version = {VERSION}`")
        if type(document["version"]) is not int or document["version"] != VERSION:
            raise ValueError(f"version is {document['version']!r}, but this Opsmith reads version {VERSION}")
        _table(document, "the file", "version", "dtype", "groups")
        dtype = _dtype(document.get("dtype", "float32"))
        workloads: Workloads = {}
        for group, entries in _groups(document.get("groups", {}), ""):
            known = workloads.setdefault(group, [])
            for number, entry in enumerate(entries, 1):
                with _at(f"entry {number} of group {group!r}"):
                    known.append(_entry(entry, dtype, Path(path).parent))
    return workloads


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{place}: {error}") from None


def _table(value: Any, what: str, *keys: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} is {value!r}, but must be a table")
    if keys and (unknown := [key for key in value if key not in keys]):
        raise ValueError(f"{what} has the unknown key {unknown[0]!r}: the keys are {', '.join(keys)}")
    return value


def _field(table: dict[str, Any], key: str, kind: type, default: Any) -> Any:
    if key in table and type(table[key]) is not kind:
        wanted = {bool: "true or false", int: "an integer", str: "a string"}[kind]
        raise ValueError(f"{key} is {table[key]!r}, but must be {wanted}")
    return table.get(key, default)


def _groups(table: Any, prefix: str) -> Iterator[tuple[str, list[Any]]]:
    """TOML nests `matmul.large` unless it is quoted; both spellings name the same group."""
    for name, value in _table(table, "groups").items():
        if isinstance(value, list):
            yield prefix + name, value
        elif isinstance(value, dict) and "operator" not in value:
            yield from _groups(value, f"{prefix}{name}.")
        else:
            raise ValueError(f"group {prefix + name!r} must be a list of entries: head each [[groups.NAME]]")


def _dtype(name: Any) -> str:
    if not isinstance(name, str):
        raise ValueError(f"dtype is {name!r}, but must be a string")
    return core.Tensor.empty([0], name).dtype


def _dims(value: Any, what: str) -> Dims:
    if not isinstance(value, list) or any(type(size) is not int for size in value):
        raise ValueError(f"{what} is {value!r}, but must be a list of integers")
    return tuple(value)


def _entry(value: Any, dtype: str, folder: Path) -> Entry:
    fields = _table(value, "it", "operator", "name", "dtype", "tensors", "options", "deterministic")
    if not (operator := _field(fields, "operator", str, "")):
        raise ValueError("it names no operator")
    dtype = _dtype(fields.get("dtype", dtype))
    tensors: dict[str, Operand | SparseOperand | str] = {}
    for name, tensor in _table(fields.get("tensors", {}), "tensors").items():
        with _at(f"tensor {name}"):
            if isinstance(tensor, dict) and "matrix" in tensor:
                _table(tensor, "it", "matrix", "dtype")
                source = _field(tensor, "matrix", str, "")
                tensors[name] = SparseOperand(source, _dtype(tensor.get("dtype", dtype)), folder)
            else:
                tensors[name] = tensor if isinstance(tensor, str) else _operand(tensor, dtype)
    for name, tensor in tensors.items():
        if isinstance(tensor, str) and not isinstance(tensors.get(tensor), Operand):
            raise ValueError(
                f"tensor {name} is {tensor!r}, which is neither a shape nor another tensor's name"
            )
    options = {name: _option(name, v) for name, v in _table(fields.get("options", {}), "options").items()}
    if both := sorted(tensors.keys() & options.keys()):
        raise ValueError(f"{both[0]} is both a tensor and an option")
    if saved := _SAVED_BY_FORMER_OPERATORS.get(operator):
        operator = operator.removeprefix("_").removesuffix("_training")
        options |= {name: True for name in saved if name not in tensors}
    deterministic = _field(fields, "deterministic", bool, False)
    return Entry(operator, tensors, options, deterministic, _field(fields, "name", str, None))


def _operand(value: Any, dtype: str) -> Operand:
    fields = value if isinstance(value, dict) else {"shape": value}
    _table(fields, "it", "shape", "dtype", "strides", "offset", *LAYOUTS)
    if "shape" not in fields:
        raise ValueError("it has no shape")
    shape = _dims(fields["shape"], "shape")
    offset = _field(fields, "offset", int, 0)
    if min((*shape, offset)) < 0:
        raise ValueError(f"shape is {list(shape)} and offset is {offset}, but neither may be negative")
    layouts = [name for name in LAYOUTS if _field(fields, name, bool, False)]
    if len(layouts) + ("strides" in fields) > 1:
        raise ValueError(f"give only one of strides, {', '.join(LAYOUTS)}")
    layout = layouts[0] if layouts else None
    if layout and len(shape) < LAYOUTS[layout]:
        raise ValueError(f"shape is {list(shape)}, but {layout} needs {LAYOUTS[layout]} dimensions or more")
    strides = _dims(fields["strides"], "strides") if "strides" in fields else dense_strides(shape, layout)
    if len(strides) != len(shape):
        raise ValueError(f"strides are {list(strides)}, but shape {list(shape)} needs {len(shape)} of them")
    return Operand(shape, _dtype(fields.get("dtype", dtype)), strides, offset)


def _option(name: str, value: Any) -> Option:
    if isinstance(value, list):
        return _dims(value, f"option {name}")
    if isinstance(value, dict) and value.keys() == {"real", "imag"}:
        return complex(value["real"], value["imag"])
    if not isinstance(value, bool | int | float | str):
        raise ValueError(f"option {name} is {value!r}, but must be a number, string, boolean or integer list")
    return value
