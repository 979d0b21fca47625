"""An edge list as rows of fields, and the lines above them. NumPy and the csv module split the fields."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy

from opsmith.sparse._files import names, numbers
from opsmith.sparse._files.source import quoted

BLANKS = " "  #: as a delimiter, any run of spaces and tabs
DELIMITERS = ("\t", ";", ",", "|", BLANKS)
_MOST_TITLE_LINES = 32
_SAMPLE_ROWS = 100

# A spreadsheet's `#N/A` is a value. After a row, a mark must follow a number and not be its percent sign.
_MARK = r"[ \t]*(?:#(?!N/A|[A-Z/0]+[!?])|%|//)"
_AFTER_ROW = r"(?<=[\d}])(?: *(?:#|//)| +% *\w|[ \t]+(?:#|//|%) )"
_COMMENT = re.compile(rf'("[^"\n]*")|(?:^{_MARK}|{_AFTER_ROW})[^\n]*'.encode(), re.MULTILINE)
_COMMENT_LINE = re.compile(f"^{_MARK}[^\n]*".encode(), re.MULTILINE)


@dataclass(frozen=True)
class Heading:
    """A line above the first row: a comment, a title or a header."""

    number: int
    text: str
    is_comment: bool


class Table:
    def __init__(self, text: bytes) -> None:
        self._text = text
        self.headings, self.first_line, start = _find_first_row(text)
        self.body = text[start:]
        if any(mark in self.body for mark in (b"#", b"%", b"//")):
            self.body = _COMMENT.sub(rb"\1", self.body)
        first = io.BytesIO(self.body).readline().decode()
        self.delimiter = _delimiter_of(first)
        if self.delimiter == "\t" and not self._needs_tabs(split(first, "\t")):
            self.delimiter = BLANKS
        self.take_sample()

    def take_sample(self) -> None:
        self.sample = [fields for _, fields in itertools.islice(self._rows(), _SAMPLE_ROWS)]
        #: How many fields a row has, not counting empty ones at its end. A header may add to it.
        self.width = self.least_width = len(trimmed(self.sample[0]))

    def _needs_tabs(self, fields: list[str]) -> bool:
        """Otherwise tabs are just blanks, which people mix with spaces and repeat to align columns."""
        titles = (split(heading.text, "\t") for heading in self.headings if not heading.is_comment)
        has_header = any(len(title) == len(fields) for title in titles)
        return has_header or not all(_is_bare_number(field) for field in fields if field)

    def expect_no_row_in_comments(self) -> None:
        """Where rows begin with a label, one that begins with a mark may be a row too."""
        for comment in _COMMENT_LINE.finditer(self._text):
            fields = split(comment[0].decode(), self.delimiter)
            if len(fields) == len(self.sample[0]) and sum(map(_is_bare_number, fields)) > 1:
                line = self.line(self._text.count(b"\n", 0, comment.start()) + 1)
                raise ValueError(
                    f"{line}, which could be a comment or an edge: quote its label, or remove it"
                )

    def line(self, number: int) -> str:
        """As a message names it."""
        return f"line {number} is {quoted(next(itertools.islice(io.BytesIO(self._text), number - 1, None)))}"

    def row(self, index: int) -> str:
        return self.line(next(itertools.islice(self._rows(), index, None))[0])

    def texts(self, place: int) -> list[str]:
        return ["".join(fields[place : place + 1]) for _, fields in self._rows()]

    def numbers(self, places: Sequence[int]) -> list[numpy.ndarray]:
        """The sources, the targets and any weights, in float64."""
        if (plain := self._plain_numbers(places)) is not None:
            return plain
        texts: list[str] = []
        for number, fields in self._rows():
            if not self.least_width <= len(fields) or any(fields[self.width :]) or max(places) >= len(fields):
                self._refuse_width(number, len(fields))
            texts += (used := [fields[place] for place in places])
            if not all(map(numbers.is_number, used)):
                has_nodes = all(map(numbers.is_number, used[:2]))
                rule = (
                    "its weight must be a number" if has_nodes else "nodes are whole numbers, counted from 0"
                )
                raise ValueError(f"{self.line(number)}, but {rule}")
        return list(numbers.parse(texts, expects_commas=self.delimiter == ";").reshape(-1, len(places)).T)

    def _plain_numbers(self, places: Sequence[int]) -> list[numpy.ndarray] | None:
        """Many times quicker, for rows of one width whose numbers have no grouped digits or percent signs."""
        count = len(self.sample[0])
        if max(places) >= count or (self.delimiter == ";" and b"." in self.body):
            return None
        cells = (cell for row in self.sample for place, cell in enumerate(row) if place in places)
        has_commas = (
            self.delimiter != "," and b"." not in self.body and any(map(numbers.has_decimal_comma, cells))
        )
        try:
            table = numpy.loadtxt(
                io.BytesIO(self.body.replace(b",", b".") if has_commas else self.body),
                dtype=[(str(place), "float64" if place in places else "S1") for place in range(count)],
                delimiter=None if self.delimiter == BLANKS else self.delimiter,
                quotechar='"',
                comments=None,
                encoding="latin-1",
                ndmin=1,
            )
        except ValueError:
            return None
        # NumPy lets a stray quote swallow the lines after it.
        swallowed = b'"' in self.body and len(table) != self.body.rstrip().count(b"\n") + 1
        if swallowed or any((table[str(place)] != b"").any() for place in range(self.width, count)):
            return None
        return [table[str(place)] for place in places]

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        lines = (_prepared(line.decode(), self.delimiter) for line in io.BytesIO(self.body))
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        number = self.first_line
        try:
            for row in reader:
                if any(fields := [field.strip() for field in row]):
                    yield number, fields
                number = self.first_line + reader.line_num
        except csv.Error as error:
            raise ValueError(f"{self.line(number)}, whose fields or quotes are broken: {error}") from None

    def _refuse_width(self, number: int, count: int) -> None:
        is_last = number > self._text.count(b"\n")
        raise ValueError(
            f"{'it is cut off: ' * (is_last and count < self.width)}{self.line(number)}, "
            f"but the first edge, on line {self.first_line}, has {self.width} fields"
        )


def split(line: str, delimiter: str) -> list[str]:
    try:
        fields = next(csv.reader([_prepared(line, delimiter)], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # A field is very long, so this isn't the delimiter.
        return [line]
    return [field.strip() for field in fields]


def trimmed(fields: list[str]) -> list[str]:
    return fields[: max((place + 1 for place, field in enumerate(fields) if field), default=0)]


def _prepared(line: str, delimiter: str) -> str:
    return line.replace("\t", " ").strip() if delimiter == BLANKS else line.rstrip(" \n") + "\n"


def _is_bare_number(field: str) -> bool:
    return " " not in field and numbers.is_number(field)


def _delimiter_of(line: str) -> str:
    """The one that finds the most numbers."""
    line = line.partition("{")[0] or line
    return max(DELIMITERS, key=lambda each: sum(map(_is_bare_number, split(line[:4096], each))))


def _find_first_row(text: bytes) -> tuple[list[Heading], int, int]:
    """Gives the lines above it, its number, and where it starts."""
    headings: list[Heading] = []
    start = titles = 0
    for number, line in enumerate(io.BytesIO(text), 1):
        is_comment = bool(_COMMENT_LINE.match(line))
        if line.strip(b' \t\n,;|"'):
            if not is_comment and _is_row(_COMMENT.sub(rb"\1", line).decode(), text, start + len(line)):
                return headings, number, start
            headings.append(Heading(number, line.decode().rstrip("\n"), is_comment))
            titles += not is_comment
            if titles > _MOST_TITLE_LINES:
                break
        start += len(line)
    lines = [heading for heading in headings if not heading.is_comment]
    if not lines:
        raise ValueError("it lists no edges")
    with_digits = (each for each in lines if re.search(r"\b\d", each.text))
    shown = next(with_digits, lines[min(1, len(lines) - 1)])
    place = f"line {shown.number} is {quoted(shown.text.encode())}"
    raise ValueError(f"{place}, but an edge is two node numbers, counted from 0")


def _is_row(line: str, text: bytes, end: int) -> bool:
    """A row has two numbers. So may a title, or a header that numbers its columns."""
    fields = split(line[:4096], delimiter := _delimiter_of(line))
    if sum(map(_is_bare_number, fields)) < 2:
        return False
    if numbers.is_number(fields[0]):
        return True
    if fields == ["", *map(str, range(len(fields) - 1))] or any(names.pairs_of_ends(fields)):
        return False
    following = text[end : end + 4096].lstrip().partition(b"\n")[0].decode(errors="replace").split()
    is_alike = sum(map(_is_bare_number, following)) > 1 and not numbers.is_number(following[0])
    return delimiter != BLANKS or is_alike or not following
