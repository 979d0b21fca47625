""".smtx, of the Deep Learning Matrix Collection: `rows, columns, entries`, then CSR's offsets and columns."""

import re

import numpy

from opsmith.sparse._files.source import Source, quoted
from opsmith.sparse._matrix import Matrix, csr


def read(source: Source) -> Matrix:
    first = source.text(whole=False).lstrip().partition(b"\n")[0]
    sizes = first.replace(b",", b" ").split()
    if len(sizes) != 3 or not all(size.isdigit() for size in sizes):
        raise ValueError(f"its size line is {quoted(first)}, but must be `rows, columns, entries`")
    rows, columns, entries = map(int, sizes)
    source.expect_shape(rows, columns)
    source.expect_room(entries, wanted := rows + 1 + entries)

    body = source.text().lstrip().partition(b"\n")[2].replace(b",", b" ")
    if stray := re.search(rb"[^\d\s]\S*", body):
        raise ValueError(f"it holds {quoted(stray[0])}, but offsets and columns are whole numbers")
    numbers = numpy.fromstring(body.strip(), "int64", sep=" ")
    if len(numbers) != wanted:
        cause = "it is cut off" if len(numbers) < wanted else "it is inconsistent"
        raise ValueError(
            f"{cause}: its size line promises {rows + 1} offsets and {entries} columns, but it has "
            f"{len(numbers)} numbers in all"
        )
    return csr(numbers[: rows + 1], numbers[rows + 1 :], numpy.ones(entries, "float32"), (rows, columns))
