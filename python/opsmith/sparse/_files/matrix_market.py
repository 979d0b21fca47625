"""Matrix Market. SciPy parses the entries, once they are known to hold nothing that it would skip."""

import io
import re
from dataclasses import dataclass

import numpy
import scipy.io

from opsmith.sparse._files.source import Source, quoted
from opsmith.sparse._matrix import Matrix, coo

# People and spreadsheets put lines above the banner, where a comment might also mention the format.
_BANNER = re.compile(
    rb"(?:\A\s*+%++[ \t]*+MatrixMarket\b|%[ \t]*+MatrixMarket(?=[ \t,;]+(?:matrix|vector)\b))([^\n]*)",
    re.IGNORECASE,
)
_SIZE_LINE = re.compile(rb"^[ \t]*([^%\s][^\n]*)", re.MULTILINE)
_NUMBER = rb"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eEdD][-+]?\d+)?|(?i:inf(?:inity)?|nan))"
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")


@dataclass(frozen=True)
class _Header:
    coordinate: bool
    has_values: bool
    symmetry: str
    rows: int
    columns: int
    entries: int
    end: int  #: where the size line does

    @property
    def fields(self) -> list[bytes]:
        return [rb"\d+"] * 2 * self.coordinate + [_NUMBER] * self.has_values


def has_banner(source: Source) -> bool:
    return bool(_BANNER.search(source.text(whole=False)))


def read(source: Source) -> Matrix:
    header = _header(source.text(whole=False))
    source.expect_shape(header.rows, header.columns)
    source.expect_room(header.entries, header.entries * len(header.fields))
    shape = header.rows, header.columns
    body = _body(source.text(), header)
    if not header.entries:
        none = numpy.empty(0, "int32")
        return coo(none, none, none.astype("float64" if header.has_values else "float32"), shape)
    if header.coordinate:
        banner = f"coordinate {'real' if header.has_values else 'pattern'} general\n"
        sizes = f"{header.rows} {header.columns} {header.entries}\n"
    else:
        banner, sizes = f"array real {header.symmetry}\n", f"{header.rows} {header.columns}\n"
    try:
        found = scipy.io.mmread(
            io.BytesIO(f"%%MatrixMarket matrix {banner}{sizes}".encode() + body), spmatrix=False
        )
    except (ValueError, OverflowError) as error:
        message = re.sub(r"^Line (\d+)", lambda m: f"entry {int(m[1]) - 2}", str(error)).rstrip(".")
        raise ValueError(f"{message}: indices count from 1 to {header.rows} and {header.columns}") from None
    if not header.coordinate:
        rows, columns = found.nonzero()
        return coo(rows, columns, found[rows, columns], shape)
    values = found.data if header.has_values else numpy.ones(header.entries, "float32")
    return coo(*_mirrored(found.row, found.col, values, header), shape)


def _header(text: bytes) -> _Header:
    if not (banner := _BANNER.search(text)):
        raise ValueError("it doesn't begin with a %%MatrixMarket banner")
    if re.search(rb"^[ \t]*\d", text[: banner.start()], re.MULTILINE):
        raise ValueError("it has numbers above its %%MatrixMarket banner")
    words = banner[1].decode(errors="replace").lower().split()
    if "complex" in words:
        raise ValueError("its values are complex, and sparse matrices here are real")
    kind, layout, field, symmetry = (*words, "", "", "", "")[:4]
    for name, word, known in (
        ("object", kind, ("matrix",)),
        ("format", layout, ("coordinate", "array")),
        ("field", field, ("real", "double", "integer", "unsigned-integer", "pattern")),
        ("symmetry", symmetry or "general", _SYMMETRIES),
    ):
        if word not in known:
            raise ValueError(f"its banner's {name} is {word!r}, which is not one of {', '.join(known)}")
    symmetry = {"": "general", "hermitian": "symmetric"}.get(symmetry, symmetry)
    if layout == "array" and field == "pattern":
        raise ValueError("its banner says both array and pattern, but an array lists values")

    if not (line := _SIZE_LINE.search(text, banner.end())):
        raise ValueError("it is cut off before its size line")
    names = ("rows", "columns", "entries")[: 3 if layout == "coordinate" else 2]
    sizes = line[1].partition(b"%")[0].split()
    if len(sizes) != len(names) or not all(size.isdigit() for size in sizes):
        raise ValueError(f"its size line is {quoted(line[1])}, but must give the {', '.join(names)}")
    rows, columns, *stated = map(int, sizes)
    if symmetry != "general" and rows != columns:
        raise ValueError(f"it is {symmetry}, but has {rows} rows and {columns} columns")
    listed = {"general": rows * columns, "symmetric": rows * (rows + 1) // 2}.get(
        symmetry, rows * (rows - 1) // 2
    )
    entries = stated[0] if stated else listed
    return _Header(layout == "coordinate", field != "pattern", symmetry, rows, columns, entries, line.end())


def _body(text: bytes, header: _Header) -> bytes:
    """The entries, one to a line. SciPy would take `1,5` or `1.5D3` for the number that they begin with."""
    body = text[header.end :] + b"\n"
    if b"%" in body:
        body = re.sub(rb"%[^\n]*", b"", body)
    entry = rb"[ \t]+".join(header.fields)
    good = re.match(rb"(?:\s*+" + entry + rb"[ \t]*\n)*+\s*+", body)
    assert good
    if good.end() < len(body):
        number = text.count(b"\n", 0, header.end) + body.count(b"\n", 0, good.end()) + 1
        line, _, rest = body[good.end() :].partition(b"\n")
        form = " ".join(["row column"] * header.coordinate + ["value"] * header.has_values)
        cut = "it is cut off: " if not rest.strip() and len(line.split()) < len(header.fields) else ""
        raise ValueError(f"{cut}line {number} is {quoted(line)}, but the banner calls for `{form}`")
    body = body.lstrip()
    if re.search(rb"\n\s", body):
        body = re.sub(rb"\n\s+", b"\n", body)
    if (count := body.count(b"\n")) != header.entries:
        cause = "it is cut off" if count < header.entries else "it is inconsistent"
        raise ValueError(f"{cause}: its size line promises {header.entries} entries, but it has {count}")
    return body.translate(bytes.maketrans(b"dD", b"ee"), delete=b"+")


def _mirrored(
    rows: numpy.ndarray, columns: numpy.ndarray, values: numpy.ndarray, header: _Header
) -> tuple[numpy.ndarray, numpy.ndarray, numpy.ndarray]:
    if header.symmetry == "general":
        return rows, columns, values
    below, above = rows > columns, rows < columns
    if below.any() and above.any():
        keys = numpy.maximum(rows, columns).astype("int64") * header.rows + numpy.minimum(rows, columns)
        if len(twice := numpy.intersect1d(keys[below], keys[above])):
            row, column = (index + 1 for index in divmod(int(twice[0]), header.rows))
            raise ValueError(
                f"it is {header.symmetry}, so it lists one triangle, but it has both ({row}, {column}) and "
                f"({column}, {row}): if it lists every entry, its banner should say general"
            )
    apart, sign = below | above, -1 if header.symmetry == "skew-symmetric" else 1
    return (
        numpy.concatenate([rows, columns[apart]]),
        numpy.concatenate([columns, rows[apart]]),
        numpy.concatenate([values, sign * values[apart]]),
    )
