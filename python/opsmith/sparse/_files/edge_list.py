"""A line for each edge: its row, its column and perhaps its weight."""

import re
from collections.abc import Sequence

import numpy

from opsmith.sparse._files import numbers
from opsmith.sparse._files.attributes import spread_into_columns
from opsmith.sparse._files.columns import Columns, ambiguous, choose
from opsmith.sparse._files.source import Source
from opsmith.sparse._files.table import Table
from opsmith.sparse._matrix import Matrix, coo

_KONECT = re.compile(r"% ?(sym|asym|bip)\s+\w*(?:weighted|positive|signed|dynamic)\b.*(?:\n% ?(\d+)\b)?")
_SAYS_UNDIRECTED = re.compile(r"^# ?Undirected graph\b", re.MULTILINE)
_SNAP_COUNT = re.compile(r"^# ?Nodes: \d+ Edges: (\d+)$", re.MULTILINE)
_OTHER_FORMAT = re.compile(r"^(?:\*vertices|nodedef>|dl\s+n\s*=)", re.MULTILINE | re.IGNORECASE)
#: NetworkX writes this above an adjacency list, and nothing above an edge list.
_ADJACENCY_LIST = re.compile(r"^# GMT \w{3} \w{3} ", re.MULTILINE)
_EARLIEST_UNIX_TIME = 10**8


def read(source: Source, wanted: Sequence[str | int] | None) -> Matrix:
    text = source.text()
    table = Table(text.replace(b"::", b"\t") if re.match(rb"\d+::\d+", text) else text)  # as in MovieLens
    above = "\n".join(heading.text for heading in table.headings)
    if _OTHER_FORMAT.search(above):
        raise ValueError("it is in Pajek's, GDF's or UCINET's format: export its edges as CSV")
    if source.suffix in (".lgl", ".adjlist") or _ADJACENCY_LIST.search(above):
        raise ValueError("it is an adjacency list: export it with one edge on each line")
    konect = _KONECT.match(above)
    spread_into_columns(table)
    if not numbers.is_number(table.sample[0][0]):
        table.expect_no_row_in_comments()
    chosen = choose(table, wanted, is_konect=bool(konect))

    sources, targets, *weights = table.numbers(chosen.places)
    ends = numpy.stack([sources, targets])
    if not (valid := (numpy.isfinite(ends) & (ends >= 0) & (ends == ends.round())).all(0)).all():
        raise ValueError(f"{table.row(int(valid.argmin()))}, but nodes are whole numbers, counted from 0")
    if chosen.is_by_order and (doubt := _no_edge(table, ends) or (weights and _no_weights(ends, *weights))):
        raise ambiguous(doubt)
    snap = _SNAP_COUNT.search(above)
    if (promised := konect[2] if konect else snap and snap[1]) and len(sources) < int(promised):
        raise ValueError(f"it is cut off: its header promises {promised} edges, but it has {len(sources)}")

    rows, columns = (int(each) + 1 for each in ends.max(1))
    shape = (rows, columns) if konect and konect[1] == "bip" else (max(rows, columns),) * 2
    source.expect_shape(*shape, "its largest node number calls for")
    values = weights[0].copy() if weights else numpy.ones(len(sources), "float32")
    is_undirected = konect[1] == "sym" if konect else bool(_SAYS_UNDIRECTED.search(above))
    undirected = numpy.full(len(sources), is_undirected) | _typed_undirected(table, chosen)
    return coo(*_mirrored(ends.astype("int64"), values, undirected), shape)


def _no_edge(table: Table, ends: numpy.ndarray) -> str | None:
    """Why the first row may be something else, such as the numbers of nodes and edges."""
    first, *others = table.sample
    if (
        table.delimiter == ","
        and first in (["0", "1"], ["0", "1", "2"])
        and others
        and all("." in row[-1] for row in others)
    ):
        return (
            f"{table.row(0)}, which could be a header that pandas wrote. If so, remove it. If it is an edge"
        )
    if table.width == 3 and re.match(rb'"\d+"[^"\n]+\n', table.body):
        return f"{table.row(0)}, whose quoted field could be a row name that R wrote. If it is a node"
    *sizes, count = first[: table.width]
    edges = ends.shape[1] - 1
    if edges and count == str(edges) and all(size.isdigit() for size in sizes):
        rows, columns = int(sizes[0]), int(sizes[-1])
        most = ends[:, 1:].max(1) + (ends[:, 1:].min() == 0)
        if most[0] <= rows and most[1] <= columns and edges <= rows * columns:
            return f"{table.row(0)}, which could be its sizes. If so, make it a comment. If it is an edge"
    return None


def _no_weights(ends: numpy.ndarray, third: numpy.ndarray) -> str | None:
    """Why a third column with no name may be something other than weights."""
    count = len(third)
    rises = (numpy.diff(third) >= 0).all() and (third == third.round()).all()
    distinct = len(numpy.unique(third)) if rises else 0
    if third.min() >= _EARLIEST_UNIX_TIME or distinct > 100 or (distinct > 2 and third.max() > 1000):
        return "its third column has no name, and could be times or ids rather than weights"
    if not ((third >= 0) & (third == third.round())).all():
        return None
    if count in (2, 3) and not third.all():
        return f"it could be {count} weighted edges, a dense matrix or a 2 × E edge index. If it lists edges"
    is_path = (ends[1, :-1] == ends[0, 1:]).all()
    if count > 4 and (numpy.diff(ends[0]) == 1).all() and not is_path and third.min() < third.max():
        return "its first column counts its lines, so it could be edge ids rather than nodes"
    return None


def _typed_undirected(table: Table, chosen: Columns) -> numpy.ndarray | bool:
    """Gephi says of each edge whether it is directed."""
    names = [name.lower() for name in chosen.header.names] if chosen.header else []
    if "type" not in names or not re.search(rb"(?i)undirected", table.body):
        return False
    return numpy.array([text.lower() == "undirected" for text in table.texts(names.index("type"))])


def _mirrored(
    ends: numpy.ndarray, values: numpy.ndarray, undirected: numpy.ndarray
) -> tuple[numpy.ndarray, numpy.ndarray, numpy.ndarray]:
    """Adds the reverse of each undirected edge, unless the file lists them all both ways."""
    apart = undirected & (ends[0] != ends[1])
    rows, columns = ends[:, apart]
    size = int(ends.max()) + 1
    if (numpy.sort(rows * size + columns) == numpy.sort(columns * size + rows)).all():
        return ends[0], ends[1], values
    return numpy.append(ends[0], columns), numpy.append(ends[1], rows), numpy.append(values, values[apart])
