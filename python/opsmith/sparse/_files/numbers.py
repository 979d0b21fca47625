"""Numbers as spreadsheets write them: with a decimal comma, grouped digits or a percent sign."""

import re
from collections.abc import Sequence

import numpy


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group} '\u2019\u202f]\d{{3}})+)"
    number = rf"(?:{whole}(?:[{decimal}]\d+|\.)?|[{decimal}]\d+)(?:e[-+]?\d+)?"
    return re.compile(rf"[-+]?(?:{number}|inf(?:inity)?|nan) ?%?", re.IGNORECASE | re.ASCII)


_WITH_POINT, _WITH_COMMA = _pattern(".", ","), _pattern(",", ".")
_GROUPS = dict.fromkeys(map(ord, " '\u2019\u202f%"))
_FROM_POINT, _FROM_COMMA = _GROUPS | {ord(","): None}, _GROUPS | {ord("."): None, ord(","): "."}


def is_number(text: str) -> bool:
    return bool(_WITH_POINT.fullmatch(text) or _WITH_COMMA.fullmatch(text))


def has_decimal_comma(text: str) -> bool:
    """Whether its comma can be nothing else."""
    return bool(_WITH_COMMA.fullmatch(text)) and not _WITH_POINT.fullmatch(text)


def parse(texts: Sequence[str], *, expects_commas: bool) -> numpy.ndarray:
    """Reads all of a file's numbers with one decimal mark. Each text must satisfy `is_number`.

    Where no number settles the mark, `1.500` is a decimal unless the file's form `expects_commas`.
    """
    marked = [text for text in texts if "," in text or "." in text]
    needs_comma = next((text for text in marked if has_decimal_comma(text)), None)
    needs_point = next((text for text in marked if not _WITH_COMMA.fullmatch(text)), None)
    if needs_comma and needs_point:
        raise ValueError(f"it has both {needs_comma!r} and {needs_point!r}: save it with one decimal mark")
    if not (needs_comma or needs_point):
        for text in marked:
            if "," in text or (expects_commas and not text.endswith(".")):
                raise ValueError(f"{text!r} could be a decimal or thousands: save it with digits ungrouped")
    spelling = _FROM_COMMA if needs_comma else _FROM_POINT
    values = (float(text.translate(spelling)) / (100 if text[-1] == "%" else 1) for text in texts)
    return numpy.fromiter(values, "float64", len(texts))
