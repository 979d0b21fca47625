"""A file's bytes, however it was compressed or encoded, and the limits on what it may ask for."""

import codecs
import gzip
import io
import zlib
from pathlib import Path

from opsmith._files import expect_size, read_bytes, read_stream, wide_encoding

_START_BYTES = 1 << 20
_MOST_INFLATION = 1032  # of deflate
_MOST_ENTRIES = 2**31 - 1
_TOO_LARGE = "if that is right, raise `max_bytes`"


class Source:
    def __init__(self, path: Path, limit: int, max_bytes: int) -> None:
        self._limit, self._max_bytes = limit, max_bytes
        self._raw = read_bytes(path, max_bytes, "its size", _TOO_LARGE)
        self._gzipped = self._raw.startswith(b"\x1f\x8b")
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        #: Enough to hold a header, so that a hopeless one is refused before the rest is inflated.
        self.start = self.content(_START_BYTES)
        if not self.start.strip():
            raise ValueError("it is empty")

    def content(self, count: int | None = None) -> bytes:
        if not self._gzipped:
            return self._raw[:count]
        try:
            stream = gzip.GzipFile(fileobj=io.BytesIO(self._raw))
            if count is None:
                return read_stream(stream, self._max_bytes, "its inflated size", _TOO_LARGE)
            return stream.read(count)
        except EOFError:
            raise ValueError("it is cut off: its gzip stream ends early") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"its gzip stream is damaged: {error}") from None

    def text(self, *, whole: bool = True) -> bytes:
        """With plain line ends, and in an encoding that agrees with ASCII."""
        data = self.content() if whole else self.start
        if encoding := wide_encoding(data):
            data = data.decode(encoding, errors="replace").encode()
        if b"\0" in data:
            raise ValueError("it holds NUL bytes, so it is neither text nor a gzip or .npz file")
        data = data.removeprefix(codecs.BOM_UTF8).replace("\N{NO-BREAK SPACE}".encode(), b" ")
        data = data.replace("\N{MINUS SIGN}".encode(), b"-")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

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
        if 2 * numbers - 1 > len(self._raw) * (_MOST_INFLATION if self._gzipped else 1):
            raise ValueError(
                f"its size line promises {entries} entries, more than a file of {len(self._raw)} bytes can "
                "hold: is it cut off?"
            )


def quoted(line: bytes) -> str:
    """A line as a message shows it."""
    text = line.strip().decode(errors="replace")
    return repr(text if len(text) <= 60 else f"{text[:60]}…")
