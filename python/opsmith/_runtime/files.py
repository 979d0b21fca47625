"""Reading files of bounded size as editors save them, and writing so that a reader never sees half."""

import contextlib
import io
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import BinaryIO

#: For sources, specs, workloads and records. docs/reference.md lists every reader's limit.
TEXT_LIMIT = 64 << 20
_CHUNK_BYTES = 1 << 20


def expect_size(size: int, limit: int, name: object, remedy: str = "") -> None:
    if size > limit:
        amount = f"{limit >> 20:,} MiB" if limit and limit % (1 << 20) == 0 else f"{limit:,} bytes"
        raise ValueError(f"{name} is over the limit of {amount}{remedy and ': '}{remedy}")


def read_stream(stream: BinaryIO | io.BufferedIOBase, limit: int, name: object, remedy: str = "") -> bytes:
    """A pipe or a compressed stream states no size and may never end, so it is counted as it comes."""
    held = io.BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        expect_size(held.tell() + len(chunk), limit, name, remedy)
        held.write(chunk)
    return held.getvalue()


def read_bytes(path: Path, limit: int = TEXT_LIMIT, name: str = "", remedy: str = "") -> bytes:
    with path.open("rb") as file:
        expect_size(os.fstat(file.fileno()).st_size, limit, name or path, remedy)
        return read_stream(file, limit, name or path, remedy)


def read_text(path: Path) -> str:
    try:
        return decode(read_bytes(path), "strict")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} has an unknown encoding (byte {error.start}): save it as UTF-8") from None


def decode(data: bytes, errors: str = "replace") -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with any line ends."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: Path, data: bytes) -> None:
    """Replaces whatever is there, keeping its mode. For a path that a user chose, use `outputs.Output`."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".opsmith-{secrets.token_hex(8)}")
    try:
        draft.touch(0o600 if path.exists() else 0o666, exist_ok=False)
        with draft.open("wb") as file:
            if path.exists():
                with contextlib.suppress(PermissionError):  # Some file systems have no owners or modes.
                    os.chown(draft, path.stat().st_uid, path.stat().st_gid)
                with contextlib.suppress(PermissionError):
                    shutil.copystat(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
