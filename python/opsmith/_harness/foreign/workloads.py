"""Turns a FlashInfer-Bench workload into an example call."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opsmith._harness.foreign.dataset import Fields
from opsmith._harness.foreign.definition import Axes, Declared, Definition
from opsmith._runtime.frameworks import dtype_name
from opsmith._spec.case import tensor

_KINDS = ("random", "scalar", "safetensors", "custom")
_LFS_POINTER = b"version https://git-lfs"


def axes_of(workload: Fields, definition: Definition) -> Axes:
    axes = workload.part("axes", optional=True)
    sizes = definition.sizes({name: axes.size(name) for name in definition.variables})
    for name in axes.values.keys() & sizes.keys():
        if axes.size(name) != sizes[name]:
            raise axes.error(name, f"is {axes.size(name)}, but the definition makes it {sizes[name]}")
    return sizes


def example_of(
    workload: Fields, definition: Definition, module: Mapping[str, Any], device: str
) -> tuple[Any, ...]:
    """Random tensors are only described. The others keep their values, which may be all that is valid."""
    sizes, inputs = axes_of(workload, definition), workload.part("inputs", optional=True)
    given = inputs.parts()
    kinds = {name: each.get("type", str) for name, each in given.items()}
    for name, kind in kinds.items():
        if name not in definition.inputs:
            raise inputs.error(name, f"is not one of the definition's inputs: {', '.join(definition.inputs)}")
        if kind not in _KINDS:
            raise given[name].error("type", f"is {kind!r}, but must be one of {', '.join(_KINDS)}")
    values = {name: given[name].get("value", int, float, bool) for name in kinds if kinds[name] == "scalar"}
    if "custom" in kinds.values():
        made = _generated(definition, module, sizes | values, device)
        values |= {name: made.get(name) for name in kinds if kinds[name] == "custom"}
    values |= {name: _stored(given[name]) for name in kinds if kinds[name] == "safetensors"}

    def argument(name: str, declared: Declared) -> Any:
        if declared.axes is None:
            if (value := values.get(name, 1)) is None:
                raise inputs.error(name, "is custom, but the definition's generator doesn't make it")
            value = value.item() if isinstance(value, Tensor) else value
            return float(value) if declared.dtype.is_floating_point else value
        described = tensor(*declared.shape(sizes), dtype=declared.dtype)
        if name not in values:
            return described
        if isinstance(value := values[name], int | float) and not declared.axes:
            value = torch.tensor(value, dtype=declared.dtype)
        if not isinstance(value, Tensor) or (value.shape, value.dtype) != (described.shape, declared.dtype):
            found = _text(value.shape, value.dtype) if isinstance(value, Tensor) else repr(value)
            wanted = _text(described.shape, declared.dtype)
            raise inputs.error(name, f"is {found}, but the definition makes it {wanted}")
        return described.filled(value)

    return tuple(argument(name, declared) for name, declared in definition.inputs.items())


def _text(shape: tuple[int, ...], dtype: torch.dtype) -> str:
    return f"{dtype_name(dtype)} {list(shape)}"


def _generated(
    definition: Definition, module: Mapping[str, Any], numbers: Mapping[str, Any], device: str
) -> dict[str, Any]:
    name = definition.fields.get("custom_inputs_entrypoint", str)
    if name not in module:
        raise definition.fields.error("reference", f"doesn't define {name}")
    with torch.random.fork_rng(devices=[] if device == "cpu" else [torch.device(device)]):
        torch.manual_seed(0)
        try:
            return dict(module[name](dict(numbers), torch.device(device)))
        except Exception as error:
            raise definition.fields.error(name, f"raised {type(error).__name__}: {error}") from error


def _stored(fields: Fields) -> Tensor:
    """A path starts at the dataset's root, or somewhere above it, so each of its tails is tried."""
    path, key = Path(fields.get("path", str)), fields.get("tensor_key", str)
    roots = [*fields.file.resolve().parents, Path.cwd()]
    places = (root.joinpath(*path.parts[start:]) for start in range(len(path.parts)) for root in roots)
    if (file := next((each for each in places if each.is_file()), None)) is None:
        raise fields.error("path", f"is {path}, which is neither beside this file nor in a folder above it")
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise fields.error("path", f"is {file}, which is only a pointer: run `git lfs pull`")
    try:
        import safetensors
    except ImportError:
        raise fields.error("type", "is safetensors, which needs a package: pip install safetensors") from None
    try:
        with safetensors.safe_open(file, "pt") as tensors:
            stored: Tensor = tensors.get_tensor(key)
    except safetensors.SafetensorError as error:
        raise fields.error("path", f"is {file}, from which {key} can't be read: {error}") from None
    return stored
