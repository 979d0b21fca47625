"""The file of an optimised model, which docs/formats.md describes."""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.outputs import Output
from opsmith.sparse._attribute import Attribute

FORMAT = "opsmith pruned model"
VERSION = 1
_HEADER = "header.json"
_LONGEST_HEADER = 64 << 20
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, TypeError)

#: The state, and the pruned tensors' attributes.
Contents = tuple[dict[str, Tensor], dict[str, Attribute]]


def write(
    path: str | os.PathLike[str], state: Mapping[str, Any], attributes: Mapping[str, Attribute]
) -> None:
    output = Output(path, "a saved model", _is_saved_model)
    listed = []
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for index, (name, tensor) in enumerate(state.items()):
            if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
                raise TypeError(f"save_model: {name} in the model's state isn't a plain tensor")
            fields = {"name": name, "dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
            listed.append(fields | {"pruned": name in attributes})
            values = tensor.detach().cpu()
            if attribute := attributes.get(name):
                archive.writestr(f"{index}.bits", _bytes_of(attribute.bits), zipfile.ZIP_DEFLATED, 1)
                values = values[attribute.mask]
            archive.writestr(f"{index}.values", _bytes_of(values))
        header = {"format": FORMAT, "version": VERSION, "tensors": listed}
        archive.writestr(_HEADER, json.dumps(header))
    output.write(content.getvalue())


def _is_saved_model(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return bool(_header(archive)["format"] == FORMAT)
    except (*_DAMAGE, KeyError, ValueError):
        return False


def read(path: str | os.PathLike[str], own: Mapping[str, Tensor]) -> Contents:
    """The file must have just the tensors of the model's `own` state, which bounds what is allocated."""
    with Path(path).open("rb") as file:
        try:
            return _read(file, own)
        except KeyError as error:
            raise ValueError(f"{os.fspath(path)}: its {_HEADER} lacks the field {error}") from None
        except _DAMAGE as error:
            raise ValueError(f"{os.fspath(path)} isn't a saved model, or is damaged: {error}") from None
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None


def _read(file: IO[bytes], own: Mapping[str, Tensor]) -> Contents:
    with zipfile.ZipFile(file) as archive:
        header = _header(archive)
        if header["format"] != FORMAT:
            raise ValueError(f"its format is {header['format']!r}, and not {FORMAT!r}")
        if header["version"] != VERSION:
            raise ValueError(
                f"its version is {header['version']!r}, but this Opsmith reads version {VERSION}"
            )
        listed = header["tensors"]
        names = [fields["name"] for fields in listed]
        if strays := [name for name in names if name not in own]:
            raise ValueError(f"it has {strays[0]!r}, which the model doesn't")
        if missing := sorted(own.keys() - names):
            raise ValueError(f"it lacks the model's {missing[0]!r}")
        if len(names) > len(own):
            raise ValueError("it lists a tensor twice")
        state, attributes = {}, {}
        for index, (name, fields) in enumerate(zip(names, listed, strict=True)):
            _expect_like(own[name], fields)
            shape, dtype = own[name].shape, getattr(torch, fields["dtype"])
            if not fields["pruned"]:
                state[name] = _tensor(archive, f"{index}.values", dtype, shape.numel()).view(shape)
                continue
            bits = _tensor(archive, f"{index}.bits", torch.uint8, shape.numel())
            attributes[name] = Attribute(bits.view(shape))
            mask = attributes[name].mask
            kept = _tensor(archive, f"{index}.values", dtype, int(mask.sum()))
            state[name] = kept.new_zeros(shape).masked_scatter_(mask, kept)
    return state, attributes


def _expect_like(own: Tensor, fields: Mapping[str, Any]) -> None:
    name, dtype = fields["name"], getattr(torch, fields["dtype"], None)
    if fields["shape"] != list(own.shape):
        raise ValueError(f"{name} has shape {fields['shape']}, but the model's has {list(own.shape)}")
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name} has the unknown dtype {fields['dtype']!r}")
    if dtype != own.dtype and not (dtype.is_floating_point and own.is_floating_point()):
        raise ValueError(f"{name} has dtype {dtype_name(dtype)}, but the model's has {dtype_name(own.dtype)}")
    if fields["pruned"] and not isinstance(own, nn.Parameter):
        raise ValueError(f"{name} is pruned, but the model's isn't a parameter")


def _header(archive: zipfile.ZipFile) -> Any:
    if _HEADER not in archive.namelist():
        raise ValueError(f"it has no {_HEADER}, so sparse.save_model didn't write it")
    if archive.getinfo(_HEADER).file_size > _LONGEST_HEADER:
        raise ValueError(f"its header is over the limit of {_LONGEST_HEADER >> 20} MiB")
    try:
        return json.loads(archive.read(_HEADER))
    except ValueError as error:
        raise ValueError(f"its {_HEADER} isn't JSON: {error}") from None


def _tensor(archive: zipfile.ZipFile, member: str, dtype: torch.dtype, count: int) -> Tensor:
    try:
        size = archive.getinfo(member).file_size
    except KeyError:
        raise ValueError(f"it has no member {member}") from None
    if size != count * dtype.itemsize:
        raise ValueError(f"{member} has {size} bytes, but should have {count * dtype.itemsize}")
    if not count:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(archive.read(member)), dtype=dtype)


def _bytes_of(tensor: Tensor) -> bytes:
    plain = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.flatten())
    return plain.view(torch.uint8).numpy().tobytes()
