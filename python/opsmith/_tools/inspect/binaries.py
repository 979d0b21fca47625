"""Turns binaries into listings, with NVIDIA's tools."""

import contextlib
import hashlib
import mmap
import os
import re
import struct
import subprocess
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from opsmith._runtime.files import write_bytes
from opsmith._runtime.machine import HOW_TO_GET_NVCC, find_tool
from opsmith._runtime.native import PACKAGE_FOLDER, core
from opsmith._runtime.paths import cache_folder

ENGINE_LIBRARY = PACKAGE_FOLDER / "lib/libopsmith.so"
ELF_MAGIC = b"\x7fELF"
#: The magic number, version 1 and a header of 16 bytes. The payload's size follows.
FATBIN_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_CUDA_MACHINE = struct.pack("<H", 190)
#: An entry of a fat binary starts with its kind, its header's and payload's sizes, and its capability.
_ENTRY = struct.Struct("<H2xIQ12xI")
_ELF_ENTRY = 2
_CACHE_LIMIT_BYTES = 256 << 20


def run_tool(name: str, *arguments: str | Path, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    command = [_tool(name), *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode != 0:
        raise ValueError(f"{name} failed:\n{(done.stderr or done.stdout).strip()}")
    return done


def _tool(name: str) -> Path:
    if (path := find_tool(name)) is None:
        remedy = HOW_TO_GET_NVCC if name == "nvcc" else f"pip install nvidia-cuda-{name}"
        raise FileNotFoundError(
            f"{name} was not found: {remedy}. A SASS listing can be inspected without it."
        )
    return path.absolute()


def is_binary(head: bytes) -> bool:
    return head.startswith((ELF_MAGIC, FATBIN_MAGIC, b"!<arch>\n"))


def is_cubin(head: bytes) -> bool:
    return head.startswith(ELF_MAGIC) and head[18:20] == _CUDA_MACHINE


def fatbins(data: bytes | mmap.mmap) -> Iterator[bytes]:
    """Returns the fat binaries in a library, object file or program: one for each .cu file."""
    start = data.find(FATBIN_MAGIC, 0)
    while 0 <= start <= len(data) - 16:
        end = start + 16 + int.from_bytes(data[start + 8 : start + 16], "little")
        # Code that reads fat binaries holds the magic number too, but no PTX (1) or ELF (2) entry after it.
        if end <= len(data) and data[start + 16 : start + 18] in (b"\1\0", b"\2\0"):
            yield data[start:end]
        else:
            end = start + 1
        start = data.find(FATBIN_MAGIC, end)


def fatbins_in(path: Path) -> list[bytes]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return list(fatbins(data))


def source_of(fatbin: bytes) -> str:
    """Returns the path that nvcc was given, which it records under -lineinfo."""
    found = re.search(rb"[^\0]+\.cu(?= ?\0)", fatbin[:4096])
    return os.fsdecode(found[0]) if found else ""


def capability(arch: str) -> int:
    if not (found := re.fullmatch(r"sm_(\d{2,3})[af]?", arch)):
        raise ValueError(f"arch is {arch!r}; expected a name such as sm_90a, or all")
    return int(found[1])


def local_capability() -> int | None:
    gpus = core.gpus()
    return gpus[0]["capability"] if gpus else None


def _capabilities_in(fatbin: bytes) -> set[int]:
    """Reads the headers of its entries, which is far quicker than unpacking them."""
    found, start = set(), 16
    while start + _ENTRY.size <= len(fatbin):
        kind, header_bytes, payload_bytes, each = _ENTRY.unpack_from(fatbin, start)
        if kind == _ELF_ENTRY:
            found.add(each)
        start += max(header_bytes + payload_bytes, _ENTRY.size)
    return found


def cubins(fatbin: bytes, arch: str | None) -> list[bytes]:
    """Returns its machine code for `arch` or "all". The default is this machine's GPU, or the newest."""
    present = _capabilities_in(fatbin)
    if not present:
        return []
    if arch is None:
        local = local_capability() or 0
        runnable = [each for each in present if each <= local and each // 10 == local // 10]
        arch = f"sm_{max(runnable or present)}"
    if arch != "all" and capability(arch) not in present:
        return []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "code.fatbin").write_bytes(fatbin)
        part_of_name = arch if arch == "all" else f"sm_{capability(arch)}"
        run_tool("cuobjdump", "--extract-elf", part_of_name, "code.fatbin", cwd=folder)
        found = sorted(
            (capability(path.suffixes[-2][1:]), path.read_bytes()) for path in folder.glob("*.sm_*.cubin")
        )
    return [cubin for _, cubin in found]


def disassemble(cubin: bytes) -> str:
    """nvdisasm's listing, with resources and source lines. It takes seconds a megabyte, so it is cached."""
    tool = _tool("nvdisasm")
    key = hashlib.sha256(f"{tool} {tool.stat().st_mtime_ns}\n".encode(errors="replace") + cubin).hexdigest()
    entry = cache_folder() / "listings-v1" / f"{key}.z"
    with contextlib.suppress(OSError, zlib.error):
        return zlib.decompress(entry.read_bytes()).decode()
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "code.cubin").write_bytes(cubin)
        listing = run_tool("nvdisasm", "--print-line-info-inline", "code.cubin", cwd=Path(scratch)).stdout
    with contextlib.suppress(OSError):  # A read-only or full cache only costs time.
        _store(entry, zlib.compress(listing.encode(), 1))
    return listing


def _store(entry: Path, data: bytes) -> None:
    write_bytes(entry, data)
    kept = 0
    for path in sorted(entry.parent.iterdir(), key=lambda path: -path.stat().st_mtime):
        kept += path.stat().st_size
        if kept > _CACHE_LIMIT_BYTES:
            path.unlink()
