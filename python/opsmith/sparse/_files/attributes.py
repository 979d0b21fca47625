"""NetworkX's edge lists, whose rows end in a dictionary such as `{'weight': 0.5}`."""

import ast
import csv
import io
import re

from opsmith.sparse._files.table import Heading, Table, split, trimmed

_ENDS_IN_DICTIONARY = re.compile(rb'[^{\n]*\{[^\n]*\}"?[ \t]*(?:\n|$)')
_ONLY_WEIGHT = re.compile(rb"\{'weight': (?:np\.\w+\()?([-+.\w]+)\)?\}")


def spread_into_columns(table: Table) -> None:
    """Gives each key a column under a header. As in NetworkX, an edge that has no weight counts as 1."""
    if not _ENDS_IN_DICTIONARY.match(table.body) or not all(each.is_comment for each in table.headings):
        return
    ends = len(
        trimmed(split(table.body[: table.body.index(b"{")].decode().removesuffix('"'), table.delimiter))
    )
    count = table.body.count(b"{")
    if table.body.count(b"{}") == count:  # The two usual forms are quick to read.
        keys, table.body = [], table.body.replace(b"{}", b"")
    elif (
        (replaced := _ONLY_WEIGHT.subn(rb"\1", table.body))[1] == count == table.body.strip().count(b"\n") + 1
    ):
        keys, table.body = ["weight"], replaced[0]
    else:
        keys, table.body = _as_csv(table)
        table.delimiter = ","
    table.take_sample()
    text = _joined([["source", "target", *["unnamed"] * (ends - 2), *keys]], table.delimiter)
    table.headings.append(Heading(table.first_line - 1, text.rstrip("\n"), is_comment=False))


def _as_csv(table: Table) -> tuple[list[str], bytes]:
    """Gives the keys, and the rows, each on the line that it had."""
    edges: list[tuple[list[str], dict[str, str]]] = []
    for number, line in enumerate(table.body.decode().split("\n"), table.first_line):
        start, brace, rest = line.partition("{")
        if brace and start.endswith('"'):  # A CSV writer quoted the dictionary.
            *ends, dictionary = split(line, table.delimiter)
        else:
            ends, dictionary = trimmed(split(start, table.delimiter)), brace + rest
        if (values := _parse(dictionary.strip() or "{}")) is None:
            raise ValueError(f"{table.line(number)}, but its attributes aren't a whole dictionary")
        if edges and (ends or brace) and len(ends) != len(edges[0][0]):
            raise ValueError(f"{table.line(number)}, but the first edge has {len(edges[0][0])} numbers")
        edges.append((ends, values))
    defaults = {key: "1" if key == "weight" else "" for _, values in edges for key in values}
    rows = [[*ends, *(defaults | values).values()] if ends else [] for ends, values in edges]
    return list(defaults), _joined(rows, ",").encode()


def _joined(rows: list[list[str]], delimiter: str) -> str:
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _parse(text: str) -> dict[str, str] | None:
    """Nothing is evaluated. JSON is Python's syntax too."""
    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        return None
    if not isinstance(tree, ast.Dict):
        return None
    return {_text_of(key): _text_of(value) for key, value in zip(tree.keys, tree.values, strict=True) if key}


def _text_of(node: ast.expr) -> str:
    if isinstance(node, ast.Call) and len(node.args) == 1:  # NumPy 2 prints `np.float64(0.5)`.
        node = node.args[0]
    return " ".join(str(node.value).split()) if isinstance(node, ast.Constant) else ast.unparse(node)
