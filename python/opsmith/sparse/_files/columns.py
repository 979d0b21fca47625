"""Which columns of an edge list hold the sources, the targets and the weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from opsmith.sparse._files import names, numbers
from opsmith.sparse._files.header import Header, candidates, expect_no_skipped_row, has_named_ends
from opsmith.sparse._files.table import BLANKS, Table

_WEIGHTS = ("weight", "quantity")


@dataclass(frozen=True)
class Columns:
    places: tuple[int, ...]  #: of the sources, the targets and any weights
    header: Header | None = None
    is_by_order: bool = False  #: whether nothing but their order speaks for them


def ambiguous(cause: str) -> ValueError:
    return ValueError(
        f"{cause}: give `columns=(source, target)` or `columns=(source, target, weight)`, "
        "by name or by position from 0. In a command or a workload file, write FILE:columns=0:1"
    )


def choose(table: Table, wanted: Sequence[str | int] | None, *, is_konect: bool) -> Columns:
    headers = candidates(table)
    fitting = [header for header in headers if header.fits]
    header = next((each for each in fitting if has_named_ends(each) or not each.may_be_prose), None)
    if asked := [column for column in wanted or () if isinstance(column, str)]:
        header = _header_with(asked, fitting or headers)
    expect_no_skipped_row(table, header, is_sure=bool(asked or (header and has_named_ends(header))))
    if header and header.fits:
        table.width = len(header.names)
        table.least_width = table.width if table.delimiter == BLANKS else 0

    if wanted:
        return Columns(_places_of(wanted, header, table.width), header)
    if is_konect and not header:
        return Columns((0, 1, 2)[: table.width])
    if header and header.names == ["", *map(str, range(table.width - 1))]:  # pandas wrote an array.
        return _by_order(table, 1)
    if header:
        return Columns(_by_name(header, table), header)
    for other in headers:
        _expect_no_objection(other, table)
    return _by_order(table, 0)


def _header_with(asked: list[str], headers: list[Header]) -> Header:
    for header in headers:
        if all(_places_named(name, header) for name in asked):
            if header.fits:
                return header
            raise ValueError("its header and its rows have different numbers of columns: give positions")
    if not headers:
        raise ValueError(f"columns names {asked[0]!r}, but it has no header: give positions, from 0")
    missing = next(name for name in asked if not _places_named(name, headers[0]))
    raise ValueError(f"columns names {missing!r}, but its header has {_listed(headers[0].names, 'and')}")


def _places_named(name: str, header: Header) -> list[int]:
    exact = [place for place, each in enumerate(header.names) if each == name]
    return exact or [place for place, each in enumerate(header.names) if each.lower() == name.strip().lower()]


def _places_of(wanted: Sequence[str | int], header: Header | None, width: int) -> tuple[int, ...]:
    places = []
    for column in wanted:
        found = _places_named(column, header) if header and isinstance(column, str) else [int(column)]
        if len(found) > 1:
            raise ValueError(f"{len(found)} of its columns are named {column!r}: give positions, from 0")
        if found[0] >= width:
            raise ValueError(f"columns has the position {column}, but its {width} columns count from 0")
        places += found
    if len(set(places)) < len(places):
        raise ValueError(f"columns is {wanted!r}, which gives one column twice")
    return tuple(places)


def _by_order(table: Table, first: int) -> Columns:
    fields = table.sample[0][first : table.width]
    if len(fields) < 2:
        raise ValueError("it has one column beside its index, but an edge is two node numbers")
    if len(fields) > 3:
        raise ambiguous(
            f"it has {len(fields):,} columns and no header that names them. A dense matrix, an adjacency "
            "list or a 2 × E edge index can't be read. If it has one edge on each line"
        )
    if not all(map(numbers.is_number, fields)):
        raise ambiguous(f"{table.row(0)}, and no header says what its text is")
    return Columns(tuple(range(first, table.width)), is_by_order=True)


def _expect_no_objection(header: Header, table: Table) -> None:
    """A line that can't serve as the header may still show that the usual order is wrong."""
    line = table.line(header.number)
    if header.fits:
        if table.width > 2 and not _allows_usual_order(header):
            raise ambiguous(f"{line}, which may name its columns")
    elif has_named_ends(header) or (
        not header.may_be_prose and table.delimiter != BLANKS and table.width > 2
    ):
        raise ambiguous(f"{line}, which has {len(header.names)} names for {table.width} columns")


def _allows_usual_order(header: Header) -> bool:
    first, second, *rest = map(names.role_of, header.names)
    if {first, second} & {"weight", "time"} or not {*rest} <= {*_WEIGHTS, "unknown"}:
        return False
    return first not in ("index", "id", "label") or rest[0] in _WEIGHTS or header.names[1].lower() == "list"


def _by_name(header: Header, table: Table) -> tuple[int, ...]:
    roles = [names.role_of(name) for name in header.names]
    numeric = [place for place in range(table.width) if _may_hold_numbers(table, place)]
    ends = _ends(header, roles, numeric)
    others = [place for place in range(table.width) if place not in ends]
    weights = [place for place in others if roles[place] == "weight"] or [
        place
        for place in others
        if roles[place] == "quantity" or (roles[place] == "unknown" and place in numeric)
    ]
    choices = _listed([header.names[place] for place in weights], "or")
    if len(weights) > 1:
        raise ambiguous(f"the weight could be {choices}")
    if weights and roles[weights[0]] not in _WEIGHTS:
        raise ambiguous(f"its column {choices} may or may not be the weight")
    return (*ends, *weights)


def _ends(header: Header, roles: list[names.Role], numeric: list[int]) -> tuple[int, int]:
    unexplained = [place for place in numeric if roles[place] in ("unknown", "id")]
    pairs = list(names.pairs_of_ends(header.names))
    if not pairs and len(twins := list(names.twin_ends(header.names))) == 1:
        pairs = twins
    if pairs:
        sources, targets = ([place for place in each if place in numeric] or each for each in pairs[0])
        # In `user, item, start, end`, the last two are times.
        is_sure = "start" not in header.names[sources[0]].lower()
        is_first = not any(place < min(sources[0], targets[0]) for place in unexplained)
        if len(sources) == len(targets) == 1 and (is_first or (is_sure and has_named_ends(header))):
            return sources[0], targets[0]
    else:
        places = [place for place, role in enumerate(roles) if role in ("unknown", "id")]
        if len(places) == 2:
            first, second = (header.names[place] for place in places)
            if not names.mentions(first, names.is_target) and not names.mentions(second, names.is_source):
                return places[0], places[1]
    raise ambiguous(
        f"its header has {_listed(header.names, 'and')}, which doesn't say which two are the nodes"
    )


def _may_hold_numbers(table: Table, place: int) -> bool:
    """Such as `5`, `$5`, `5 kg` or a dictionary of attributes."""
    cells = ("".join(row[place : place + 1]) for row in table.sample)
    return any(numbers.is_number(cell) or cell.lstrip("$€£(-")[:1].isdigit() or "{" in cell for cell in cells)


def _listed(texts: Sequence[str], conjunction: str) -> str:
    *first, last = [*map(repr, texts[:12]), *["more"] * (len(texts) > 12)] or [""]
    return f"{', '.join(first)} {conjunction} {last}" if first else last
