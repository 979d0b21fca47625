"""A line for each edge: its row, its column and perhaps its weight."""

import io
import re
from dataclasses import dataclass

import numpy

from opsmith.sparse._files.source import Source, quoted
from opsmith.sparse._matrix import Matrix, coo

_COMMENT = re.compile(rb"(?:#|%|//)[^\n]*")
_MOST_TITLE_LINES = 8
_NO_WEIGHT = re.compile(r"time|date|year|type|label|class|relation|^ts?$|(^|\W|_)id$")
_NAMES = {
    "row": ("source", "src", "from", "row"),
    "column": ("target", "dst", "dest", "destination", "to", "col", "column"),
    "weight": ("weight", "weights", "value", "val", "w"),
}


@dataclass(frozen=True)
class _Form:
    delimiter: bytes | None
    width: int  #: how many fields a line has
    used: tuple[int, ...]  #: the places of the row, the column and any weight
    skipped: int  #: the lines before the first edge


def read(source: Source) -> Matrix:
    text = _plain(source.text())
    form = _form_of(text)
    if form.delimiter in (b";", b"\t") and b"," in text:
        text = _with_decimal_points(text)
    # With every field given a type, a line with too many of them is an error too.
    fields = [(f"f{place}", "float64" if place in form.used else "S1") for place in range(form.width)]
    try:
        table = numpy.loadtxt(
            io.BytesIO(text),
            dtype=fields,
            delimiter=form.delimiter.decode() if form.delimiter else None,
            skiprows=form.skipped,
            quotechar='"',
            comments=None,
            encoding="latin-1",
            ndmin=1,
        )
    except ValueError as error:
        raise ValueError(_first_fault(text, form) or str(error)) from None
    rows, columns, *weights = (table[f"f{place}"] for place in form.used)
    nodes = numpy.stack([rows, columns])
    if not (numpy.isfinite(nodes) & (nodes >= 0) & (nodes == nodes.round())).all():
        raise ValueError(_first_fault(text, form))
    size = int(nodes.max()) + 1
    source.expect_shape(size, size, "its largest node number calls for")
    values = weights[0].copy() if weights else numpy.ones(len(table), "float32")
    return coo(rows.astype("int64"), columns.astype("int64"), values, (size, size))


def _plain(text: bytes) -> bytes:
    """Without comments, NetworkX's braces, or what a spreadsheet leaves at the ends of lines."""
    if any(mark in text for mark in (b"#", b"%", b"//")):
        text = _COMMENT.sub(b"", text)
    if b"{" in text:
        text = re.sub(rb"\{(?:[^{}\n]*?'weight': ([^,}]+))?[^{}\n]*\}", rb"\1", text)
    return re.sub(rb'(?:[ \t,;]|"")+$', b"", text, flags=re.MULTILINE)


def _with_decimal_points(text: bytes) -> bytes:
    """A spreadsheet writes decimal commas in much of the world, and elsewhere parts thousands with them."""
    numbers = re.findall(rb"\d+,\d+", text)
    if numbers and all(re.fullmatch(rb"[1-9]\d{0,2},\d{3}", number) for number in numbers):
        raise ValueError(f"{quoted(numbers[0])} could be a decimal or thousands: save it without the commas")
    return text.replace(b",", b".")


def _delimiter_of(line: bytes) -> bytes | None:
    line = re.sub(rb'"[^"]*"', b"0", line.strip())
    if b"\t" in line and all(len(field.split()) == 1 for field in line.split(b"\t")) and b",\t" not in line:
        return b"\t" if b"," in line else None
    return next((mark for mark in (b";", b",", b"|") if mark in line), None)


def _fields(line: bytes, delimiter: bytes | None) -> list[bytes]:
    masked = re.sub(rb'"([^"]*)"', lambda m: m[1].replace(delimiter or b" ", b"_"), line)
    return [field.strip() for field in masked.split(delimiter)]


def _is_number(field: bytes) -> bool:
    try:
        float(field.replace(b",", b"."))
    except ValueError:
        return False
    return b"_" not in field


def _form_of(text: bytes) -> _Form:
    """From the first line that has two numbers, and the header above it."""
    above: list[tuple[int, bytes]] = []
    for skipped, line in enumerate(io.BytesIO(text)):
        delimiter = _delimiter_of(line)
        fields = _fields(line, delimiter)
        if len(fields) > 1 and all(map(_is_number, fields[:2])):
            header = _fields(above[-1][1], delimiter) if above else []
            if len(header) == len(fields) and any(map(_is_number, header[:2])):
                break
            return _Form(delimiter, len(fields), _used(header, fields), skipped)
        if line.strip():
            above.append((skipped + 1, line))
        if len(above) > _MOST_TITLE_LINES:
            break
    if not above:
        raise ValueError("it lists no edges")
    number, line = next(
        (each for each in above if any(map(_is_number, _fields(each[1], _delimiter_of(each[1]))))), above[-1]
    )
    raise ValueError(f"line {number} is {quoted(line)}, but an edge is two node numbers, counted from 0")


def _used(header: list[bytes], fields: list[bytes]) -> tuple[int, ...]:
    if len(header) != len(fields):
        return tuple(range(min(len(fields), 3)))
    names = [name.decode(errors="replace").lower() for name in header]
    found = {role: [i for i, name in enumerate(names) if name in known] for role, known in _NAMES.items()}
    first = int(names[0] == "" and len(names) > 2 and all(names[1:]))  # pandas writes its index there
    ends = (found["row"][0], found["column"][0]) if found["row"] and found["column"] else (first, first + 1)
    others = [i for i in range(first, len(names)) if i not in ends]
    weights = [i for i in others if i in found["weight"] or "weight" in names[i]]
    weights = weights or [i for i in others if _is_number(fields[i]) and not _NO_WEIGHT.search(names[i])]
    if len(weights) > 1:
        choices = " or ".join(repr(names[i]) for i in weights)
        raise ValueError(f"the weight could be {choices}: name just one column `weight`")
    return (*ends, *weights)


def _first_fault(text: bytes, form: _Form) -> str:
    for number, line in enumerate(io.BytesIO(text), 1):
        if number <= form.skipped or not line.strip():
            continue
        fields, place = _fields(line, form.delimiter), f"line {number} is {quoted(line)}"
        if len(fields) != form.width:
            cut = "" if line.endswith(b"\n") or len(fields) > form.width else "it is cut off: "
            return f"{cut}{place}, but the first edge, on line {form.skipped + 1}, has {form.width} fields"
        ends, weights = [fields[i] for i in form.used[:2]], [fields[i] for i in form.used[2:]]
        if not all(_is_number(end) and float(end) >= 0 and float(end).is_integer() for end in ends):
            return f"{place}, but nodes are whole numbers, counted from 0"
        if not all(map(_is_number, weights)):
            return f"{place}, but its weight must be a number"
    return ""
