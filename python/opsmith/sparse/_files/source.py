"""A file's bytes, however it was compressed or encoded, and the limits on what it may ask for."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path, PurePath

from opsmith._runtime.files import decode, expect_size, read_bytes, read_stream

_START_BYTES = 1 << 20
_MOST_ENTRIES = 2**31 - 1
_MOST_INFLATION = 1032  # of gzip; the others have no useful bound
_TOO_LARGE = "if that is right, raise `max_bytes`"
_COMPRESSIONS: dict[bytes, tuple[str, Callable[[io.BytesIO], io.BufferedIOBase]]] = {
    b"\x1f\x8b": ("gzip", lambda stream: gzip.GzipFile(fileobj=stream)),
    b"BZh": ("bzip2", bz2.BZ2File),
    b"\xfd7zXZ": ("xz", lzma.LZMAFile),
}


class Source:
    def __init__(self, name: str, raw: bytes, limit: int, max_bytes: int) -> None:
        self.name, self._raw, self._limit, self._max_bytes = name, raw, limit, max_bytes
        self._compression = next((how for magic, how in _COMPRESSIONS.items() if raw.startswith(magic)), None)
        self.suffix = PurePath(re.sub(r"\.(gz|bz2|xz)$", "", name.lower())).suffix
        #: Enough to hold a header, so that a hopeless one is refused before the rest is inflated.
        self.start = self.content(_START_BYTES)
        if not self.start.strip():
            raise ValueError("it is empty")

    @classmethod
    def open(cls, path: Path, limit: int, max_bytes: int) -> "Source":
        return cls(path.name, read_bytes(path, max_bytes, "its size", _TOO_LARGE), limit, max_bytes)

    def member(self, name: str, raw: bytes) -> "Source":
        """A file in this archive, under the same limits."""
        return Source(name, raw, self._limit, self._max_bytes)

    def content(self, count: int | None = None) -> bytes:
        if not self._compression:
            return self._raw[:count]
        method, inflate = self._compression
        try:
            stream = inflate(io.BytesIO(self._raw))
            if count is None:
                return read_stream(stream, self._max_bytes, "its inflated size", _TOO_LARGE)
            return stream.read(count)
        except EOFError:
            raise ValueError(f"it is cut off: its {method} stream ends early") from None
        except (OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"its {method} stream is damaged: {error}") from None

    def text(self, *, whole: bool = True) -> bytes:
        """In UTF-8, with plain line ends, spaces and minus signs."""
        data = decode(self.content() if whole else self.start).encode()
        if b"\0" in data:
            raise ValueError("it holds NUL bytes, so it isn't text: if it is an archive, unpack it first")
        data = data.replace("\N{NO-BREAK SPACE}".encode(), b" ")
        return data.replace("\N{MINUS SIGN}".encode(), b"-")

    def expect_shape(self, rows: int, columns: int, what: str = "its size line promises") -> None:
        if max(rows, columns) > self._limit:
            raise ValueError(
                f"{what} {rows} rows and {columns} columns, over the limit of {self._limit}: "
                "if that is right, raise `limit`"
            )

    def expect_inflated_size(self, size: int) -> None:
        expect_size(size, self._max_bytes, "its inflated size", _TOO_LARGE)

    def expect_room(self, entries: int, numbers: int) -> None:
        """Each number takes at least a digit and a space."""
        if entries > _MOST_ENTRIES:
            raise ValueError(f"its size line promises {entries} entries, over the limit of {_MOST_ENTRIES}")
        room: float = len(self._raw)
        if self._compression:
            room = room * _MOST_INFLATION if self._compression[0] == "gzip" else float("inf")
        if 2 * numbers - 1 > room:
            raise ValueError(
                f"its size line promises {entries} entries, more than a file of {len(self._raw)} bytes can "
                "hold: is it cut off?"
            )


def quoted(line: bytes) -> str:
    """A line as a message shows it."""
    text = line.strip().decode(errors="replace")
    return repr(text if len(text) <= 60 else f"{text[:60]}…")
