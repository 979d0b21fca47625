"""Reading a sparse matrix from a file. NumPy and SciPy are imported only then."""

import os
from pathlib import Path

from opsmith.sparse._files.source import Source
from opsmith.sparse._matrix import Matrix

LIMIT = 2**27
MAX_BYTES = 2**31


def load(
    path: str | os.PathLike[str],
    *,
    device: object = None,
    dtype: object = None,
    limit: int = LIMIT,
    max_bytes: int = MAX_BYTES,
) -> Matrix:
    """Reads Matrix Market, .smtx, SciPy's .npz or an edge list, plain or gzipped.

    The values are a NumPy array: float32 ones if the file has none, and otherwise float64, unless `dtype` or
    an .npz says otherwise. `limit` is the most rows or columns that a file may ask for, since even empty
    ones take memory. `max_bytes` bounds its size, both as stored and once inflated. A file that is past
    either, damaged or inconsistent raises ValueError.
    """
    for name, value in (("limit", limit), ("max_bytes", max_bytes)):
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"{name} is {value!r}, but must be an integer of at least 0")
    try:
        matrix = _read(Source(Path(path), limit, max_bytes))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    return matrix.to(device, dtype)


def _read(source: Source) -> Matrix:
    from opsmith.sparse._files import edge_list, matrix_market, npz, smtx

    if source.start.startswith(b"PK\x03\x04") or source.suffix == ".npz":
        return npz.read(source)
    if matrix_market.has_banner(source) or source.suffix in (".mtx", ".mm"):
        return matrix_market.read(source)
    return smtx.read(source) if source.suffix == ".smtx" else edge_list.read(source)
