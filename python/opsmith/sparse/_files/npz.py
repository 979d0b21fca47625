"""What `scipy.sparse.save_npz` writes. Nothing is unpickled."""

import io
import math
import zipfile
import zlib

import numpy
import scipy.sparse

from opsmith.sparse._files.source import Source
from opsmith.sparse._matrix import Matrix, matrix


def read(source: Source) -> Matrix:
    content = source.content()
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        source.expect_inflated_size(sum(member.file_size for member in archive.infolist()))
        _expect_whole_arrays(archive)
        with numpy.load(io.BytesIO(content)) as arrays:
            if not {"format", "shape", "data"} <= set(arrays):
                raise ValueError(f"it has the arrays {', '.join(arrays)}, so save_npz didn't write it")
            if len(shape := arrays["shape"].ravel().tolist()) != 2:
                raise ValueError(f"it has shape {shape}, but a matrix has two dimensions")
        source.expect_shape(shape[0], shape[1], "it has")
        found = scipy.sparse.load_npz(io.BytesIO(content))
    except (zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it is cut off or damaged, and no zip archive: {error}") from None
    except (KeyError, NotImplementedError) as error:
        raise ValueError(f"save_npz didn't write it: {error}") from None
    if found.dtype.kind == "c":
        raise ValueError("its values are complex, and sparse matrices here are real")
    if found.format in ("csc", "bsr"):  # SciPy converts these without looking
        found.check_format(full_check=True)
    return matrix(found)


def _expect_whole_arrays(archive: zipfile.ZipFile) -> None:
    """NumPy would allocate whatever an array's header asks for."""
    formats = numpy.lib.format
    for member in archive.infolist():
        with archive.open(member) as file:
            old = formats.read_magic(file) == (1, 0)
            shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(file)
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(
                f"its {member.filename} promises {math.prod(shape)} elements, more than its "
                f"{member.file_size} bytes can hold"
            )
