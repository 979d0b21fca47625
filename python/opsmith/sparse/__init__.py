"""Sparse matrices, for `opsmith.spmm` and `opsmith.sddmm`."""

from opsmith.sparse._files import load
from opsmith.sparse._matrix import Matrix, coo, csr, matrix

__all__ = ["Matrix", "coo", "csr", "load", "matrix"]
