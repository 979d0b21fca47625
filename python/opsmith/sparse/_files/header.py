"""Which of the lines above an edge list's rows is its header."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from opsmith.sparse._files import names, numbers
from opsmith.sparse._files.table import BLANKS, DELIMITERS, Heading, Table, split, trimmed

_MOST_LINES = 64
_LONGEST_LINE = 1 << 16


@dataclass(frozen=True)
class Header:
    number: int  #: of its line
    names: list[str]
    fits: bool  #: whether the rows have as many columns
    may_be_prose: bool  #: such as `# a small graph`, which has as many words as the rows have columns


def candidates(table: Table) -> list[Header]:
    """Each way to read a line as names, the likeliest first."""
    lines = [each for each in table.headings[-_MOST_LINES:] if len(each.text) <= _LONGEST_LINE]
    lines.sort(key=lambda each: (each.is_comment, -each.number))
    headers = [
        header for line in lines for header in _readings(line, table) if len(trimmed(header.names)) > 1
    ]
    return sorted(headers, key=lambda header: not (header.fits and has_named_ends(header)))


def has_named_ends(header: Header) -> bool:
    if header.may_be_prose and not header.fits and not all(map(_is_known, header.names)):
        return False
    return any(names.pairs_of_ends(header.names))


def expect_no_skipped_row(table: Table, header: Header | None, *, is_sure: bool) -> None:
    """A damaged first row mustn't pass for a title, nor for a row of units under the header."""
    for line in table.headings:
        if line.is_comment or (header and line.number == header.number and is_sure):
            continue
        fields = split(line.text, table.delimiter)
        if fields[:2] == ["", "0"]:  # This is the header that pandas writes for an array.
            continue
        has_width = len(fields) == len(table.sample[0])
        is_row = (has_width or (len(fields) > 1 and table.delimiter != BLANKS)) and (
            numbers.is_number(fields[0]) or (has_width and any(map(_is_value, fields)))
        )
        is_below = bool(header and not header.may_be_prose and line.number > header.number)
        if is_row or (is_below and has_width and all(field[:1].isalnum() for field in fields[:2])):
            raise ValueError(f"{table.line(line.number)}, but an edge is two node numbers, counted from 0")


def _is_value(field: str) -> bool:
    """A title may have a year in it."""
    return numbers.is_number(field) and not re.fullmatch(r"(19|20)\d\d", field)


def _readings(line: Heading, table: Table) -> Iterator[Header]:
    texts = [line.text]
    if line.is_comment:
        bare = re.sub(r"^[ \t]*[#%/]+ *(?:[\w ]*+:\s)?", "", line.text)  # It may begin `# Columns: `.
        texts = [bare, re.sub(r"[()\[\]<>]", "", bare).strip()]
    is_apart = line.is_comment or line.number + 1 < table.first_line
    for text in dict.fromkeys(texts):
        for delimiter in dict.fromkeys((table.delimiter, *DELIMITERS)):
            fields = split(text, delimiter)
            if delimiter == BLANKS:
                may_be_prose = is_apart or table.delimiter != BLANKS or table.width == 2
                may_be_prose |= text[:1].isupper() and text[1:].islower()
            else:
                is_own = table.delimiter in (delimiter, BLANKS if delimiter == "\t" else delimiter)
                may_be_prose = not is_own or (line.is_comment and f"{delimiter} " in text)
            for found in (fields, _joined(fields)) if delimiter == BLANKS else (fields,):
                if text.startswith('"') and len(found) == table.width - 1 and table.body.startswith(b'"'):
                    found = ["", *found]  # R gives the column of row names no name.
                fitted = _fitted(found, table)
                yield Header(line.number, fitted or trimmed(found), bool(fitted), may_be_prose)


def _joined(words: list[str]) -> list[str]:
    """The names in `Source Node Target Node Time Stamp`."""
    joined = re.sub(r"\n(?=(?:node|vertex|id|stamp|\d)$|[(\[])", " ", "\n".join(words), flags=re.I | re.M)
    return joined.split("\n")


def _fitted(fields: list[str], table: Table) -> list[str] | None:
    """Spreadsheets pad rows with empty fields, and other writers leave them out."""
    width = max(len(trimmed(fields)), table.width)
    most = table.width if table.delimiter == BLANKS else max(map(len, table.sample))
    return fields[:width] if width <= min(len(fields), most) else None


def _is_known(name: str) -> bool:
    return names.role_of(name) != "unknown" or names.is_source(name) or names.is_target(name)
