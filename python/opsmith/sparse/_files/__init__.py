"""Reading a sparse matrix from a file. NumPy and SciPy are imported only then."""

import os
from collections.abc import Sequence
from pathlib import Path

from opsmith.sparse._files.source import Source
from opsmith.sparse._matrix import Matrix

LIMIT = 2**27
MAX_BYTES = 2**31


def load(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str | int] | None = None,
    device: object = None,
    dtype: object = None,
    limit: int = LIMIT,
    max_bytes: int = MAX_BYTES,
) -> Matrix:
    """Reads Matrix Market, .smtx, SciPy's .npz or an edge list, plain, compressed or in an archive.

    `columns` chooses an edge list's (source, target) or (source, target, weight), by name or by position from
    0. A file whose columns are ambiguous is refused without it.

    The values are a NumPy array: float32 ones if the file has none, and otherwise float64, unless `dtype` or
    an .npz says otherwise. `limit` is the most rows or columns that a file may ask for, since even empty
    ones take memory. `max_bytes` bounds its size, both as stored and once inflated. A file that is past
    either, damaged or inconsistent raises ValueError.
    """
    for name, value in (("limit", limit), ("max_bytes", max_bytes)):
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"{name} is {value!r}, but must be an integer of at least 0")
    if columns is not None:
        _expect_columns(columns)
    try:
        matrix = _read(Source.open(Path(path), limit, max_bytes), columns)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    return matrix.to(device, dtype)


def _expect_columns(columns: object) -> None:
    if not (
        isinstance(columns, tuple | list)
        and len(columns) in (2, 3)
        and all(isinstance(each, str) or (type(each) is int and each >= 0) for each in columns)
    ):
        raise ValueError(
            f"columns is {columns!r}, but must be (source, target) or (source, target, weight), "
            "each a name or a position from 0"
        )


def _read(source: Source, columns: Sequence[str | int] | None) -> Matrix:
    from opsmith.sparse._files import archives

    if not archives.is_archive(source) or not (member := archives.unpack(source)):
        return _read_file(source, columns)
    try:
        if archives.is_archive(member) and archives.unpack(member):
            raise ValueError("it is another archive: unpack it first")
        return _read_file(member, columns)
    except ValueError as error:
        raise ValueError(f"{member.name} in this archive: {error}") from None


def _read_file(source: Source, columns: Sequence[str | int] | None) -> Matrix:
    from opsmith.sparse._files import edge_list, matrix_market, npz, smtx

    if source.start.startswith(b"PK\x03\x04") or source.suffix == ".npz":
        read = npz.read
    elif matrix_market.has_banner(source) or source.suffix in (".mtx", ".mm"):
        read = matrix_market.read
    elif source.suffix == ".smtx":
        read = smtx.read
    else:
        return edge_list.read(source, columns)
    if columns:
        raise ValueError("it isn't an edge list, so it has no `columns` to choose")
    return read(source)
