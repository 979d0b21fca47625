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
    """Makes a matrix from a list of each row's columns. `values` changes the layout of its values."""
    indptr = [0, *accumulate(map(len, rows))]

    @functools.cache
    def make(device: str) -> Matrix:
        indices = torch.tensor([column for row in rows for column in row], dtype=torch.int64, device=device)
        ones = torch.ones(len(indices), device=device)
        return csr(torch.tensor(indptr, device=device), indices, ones, (len(rows), columns))

    source = Described(name, (len(rows), columns), indptr[-1], make)
    return _Sparse(source, values(tensor(source.nnz)) if values else None)


def drawn(columns: int, lengths: Sequence[int], *, repeats: bool = False) -> Rows:
    """Draws random columns for rows of these lengths. They are distinct and sorted unless `repeats`."""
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
    """Casts a tensor to its accumulator's dtype."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def once_for_each_matrix(convert: Callable[[Matrix], Converted]) -> Callable[[Matrix], Converted]:
    """Caches a baseline's conversion of a matrix, so that `bench` times no one's preparation."""
    made: weakref.WeakKeyDictionary[Matrix, Converted] = weakref.WeakKeyDictionary()

    def converted(A: Matrix) -> Converted:
        if A not in made:
            made[A] = convert(A)
        return made[A]

    return converted
