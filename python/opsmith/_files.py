"""Reading files of bounded size as editors save them, and writing so that a reader never sees half."""

import codecs
import io
import os
import secrets
from pathlib import Path
from typing import BinaryIO

#: For sources, specs, workloads and records. docs/limits.md lists every reader's limit.
TEXT_LIMIT = 64 << 20
_CHUNK_BYTES = 1 << 20

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def wide_encoding(data: bytes) -> str | None:
    """UTF-16 or UTF-32, if the data begins with the mark of one."""
    return next((name for mark, name in _MARKS if data.startswith(mark)), None)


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
    return decode(read_bytes(path), path)


def decode(data: bytes, path: Path) -> str:
    try:
        text = data.decode(wide_encoding(data) or "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} has an unknown encoding (byte {error.start}): save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters: if it is text, save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: Path, data: bytes) -> None:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(data)
        return
    draft = path.with_name(f".{path.name}.{os.getpid()}.{secrets.token_hex(4)}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
