"""The matrix in a tar or zip archive, as SuiteSparse, KONECT and others serve it."""

import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Collection
from pathlib import PurePosixPath

from opsmith.sparse._files.source import Source

_NOT_DATA = re.compile(
    r"(^|/)(\.[^./]|__MACOSX/|readme|licen[cs]e|citation)|\.(md|html?|pdf|bib)$", re.IGNORECASE
)


def is_archive(source: Source) -> bool:
    return _is_tar(source) or (source.start.startswith(b"PK") and source.start[2:4] in (b"\3\4", b"\5\6"))


def unpack(source: Source) -> Source | None:
    """Gives None for NumPy's .npz, which is a zip archive of arrays."""
    content = io.BytesIO(source.content())
    try:
        if _is_tar(source):
            with tarfile.open(fileobj=content, mode="r:") as tar:
                files = {member.name: member for member in tar if member.isfile()}
                name = _matrix_among(files)
                source.expect_inflated_size(files[name].size)
                stream = tar.extractfile(files[name])
                assert stream
                return source.member(name, stream.read())
        with zipfile.ZipFile(content) as archive:
            names = [member.filename for member in archive.infolist() if not member.is_dir()]
            if names and all(name.endswith(".npy") for name in names):
                return None
            name = _matrix_among(names)
            source.expect_inflated_size(archive.getinfo(name).file_size)
            return source.member(name, archive.read(name))
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"it is an archive that is cut off or damaged: {error}") from None
    except RuntimeError as error:  # It is encrypted, or uses a method that Python lacks.
        raise ValueError(f"it is an archive that can't be read, so unpack it first: {error}") from None


def _is_tar(source: Source) -> bool:
    return source.start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in source.start[:257]


def _matrix_among(names: Collection[str]) -> str:
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise ValueError("it is a spreadsheet or a document, in a zip archive: save it as CSV")
    data = [name for name in names if not _NOT_DATA.search(name)]
    # SuiteSparse has NAME/NAME.mtx beside right-hand sides and coordinates, and KONECT has out.NAME.
    main = [
        name
        for name in data
        if (path := PurePosixPath(name)).name == f"{path.parent.name}.mtx" or path.name.startswith("out.")
    ]
    if len(chosen := main or data) == 1:
        return chosen[0]
    shown = ", ".join([*(chosen or list(names))[:8], *["…"] * (len(chosen) > 8)]) or "nothing"
    raise ValueError(f"it is an archive that holds {shown}: unpack it, and load the matrix's own file")
