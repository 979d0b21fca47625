"""What the specs of the sparse operators share: small patterns written out, and help for their peers."""

import functools
import random
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TypeVar

import torch

from opsmith.sparse._described import Described
from opsmith.sparse._matrix import Matrix, csr
from opsmith.spec import Operand, _Sparse, tensor

Rows = Sequence[Sequence[int]]
Converted = TypeVar("Converted")


def listed(
    name: str, columns: int, rows: Rows, values: Callable[[Operand], Operand] | None = None
) -> _Sparse:
    """A matrix from each row's columns. `values` gives their layout."""
    indptr = [0, *accumulate(map(len, rows))]

    @functools.cache
    def make(device: str) -> Matrix:
        indices = torch.tensor([column for row in rows for column in row], dtype=torch.int64, device=device)
        ones = torch.ones(len(indices), device=device)
        return csr(torch.tensor(indptr, device=device), indices, ones, (len(rows), columns))

    source = Described(name, (len(rows), columns), indptr[-1], make)
    return _Sparse(source, values(tensor(source.nnz)) if values else None)


def drawn(columns: int, lengths: Sequence[int], *, repeats: bool = False) -> Rows:
    """Distinct and sorted columns, or else in any order and with duplicates."""
    chance = random.Random(columns)
    if repeats:
        return [chance.choices(range(columns), k=length) for length in lengths]
    return [sorted(chance.sample(range(columns), length)) for length in lengths]


def rows_of(A: Matrix) -> torch.Tensor:
    """Each entry's row."""
    return torch.repeat_interleave(A.indptr.diff().long(), output_size=A.nnz)


def longest_row(A: Matrix) -> int:
    return int(A.indptr.diff().max()) if A.shape[0] else 0


def widened(x: torch.Tensor) -> torch.Tensor:
    """In the dtype that it is summed in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def once_for_each_matrix(convert: Callable[[Matrix], Converted]) -> Callable[[Matrix], Converted]:
    """A peer's own form of a matrix is its preparation, which `bench` leaves out as it does ours."""
    made: weakref.WeakKeyDictionary[Matrix, Converted] = weakref.WeakKeyDictionary()

    def converted(A: Matrix) -> Converted:
        if A not in made:
            made[A] = convert(A)
        return made[A]

    return converted
