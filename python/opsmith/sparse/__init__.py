"""Sparse matrices, for `opsmith.spmm` and `opsmith.sddmm`, and the masks of pruned models."""

from opsmith.sparse._attribute import Attribute
from opsmith.sparse._files import load
from opsmith.sparse._matrix import Matrix, coo, csr, matrix
from opsmith.sparse._propagate import propagate

__all__ = ["Attribute", "Matrix", "coo", "csr", "load", "matrix", "propagate"]
