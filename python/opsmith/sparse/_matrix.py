"""The sparse matrix, and making one from arrays."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

from opsmith._frameworks import dtype_name
from opsmith._native import core
from opsmith.sparse import _arrays

DTYPES = ("float16", "bfloat16", "float32", "float64")
_LARGEST_SIZE = 2**31 - 1
_live: "weakref.WeakValueDictionary[int, Structure]" = weakref.WeakValueDictionary()


class Structure:
    """What all of the matrices with one pattern share. Releasing a GPU view waits, so views are kept."""

    def __init__(self, pattern: core.Pattern, order: core.Tensor | None = None) -> None:
        self.pattern = pattern
        self.shape, self.nnz, self.device = pattern.shape, pattern.nnz, pattern.device
        self._order = order  # where each entry was, if the pattern is a reordering
        self._views: dict[tuple[str, str], Any] = {}
        self._transposed: Structure | None = None
        self.torch_indices: tuple[Any, Any] | None = None
        _live[pattern.address] = self

    @classmethod
    def of(cls, pattern: core.Pattern) -> "Structure":
        return _live.get(pattern.address) or cls(pattern)

    def view(self, name: str, like: object) -> Any:
        key = name, _arrays.framework_of(like)
        if key not in self._views:
            tensor = self._order if name == "order" else getattr(self.pattern, name)
            assert tensor is not None
            self._views[key] = _arrays.adopt(tensor, key[1])
        return self._views[key]

    def make_torch_indices(self) -> tuple[Any, Any]:
        """`indptr` and `indices` as PyTorch's operators take them, and as a backward pass may keep them."""
        import torch

        with torch.inference_mode(False):
            indptr, indices = (_arrays.adopt(x, "torch") for x in (self.pattern.indptr, self.pattern.indices))
        self.torch_indices = indptr, indices
        return self.torch_indices

    def transposed(self, like: object) -> "Structure":
        if not self._transposed:
            self._transposed = Structure(*self.pattern.transposed(like))
        return self._transposed

    def reorder(self, values: Any) -> Any:
        """From the order of what the pattern was made from, to its own."""
        assert self._order is not None
        if _arrays.framework_of(values) == "torch":  # so that gradients flow
            return values.index_select(0, self.view("order", values))
        return core.gather(values, self._order)


class Matrix:
    """A pattern of entries in CSR order, and an array of their values.

    The pattern is validated once, never changes, and keeps the formats that kernels prepare from it. The
    values are the caller's own array, read afresh at each call. `csr`, `coo`, `matrix` and `load` make one.
    """

    __slots__ = ("__weakref__", "_prepared", "_structure", "_values")

    def __init__(self, structure: Structure, values: Any) -> None:
        _expect_values(values, structure)
        self._structure, self._prepared, self._values = structure, structure.pattern, values
        # Now, since torch.compile can read them but not make them.
        if not structure.torch_indices and _arrays.may_meet_torch(values):
            structure.make_torch_indices()

    @property
    def shape(self) -> tuple[int, int]:
        return self._structure.shape

    @property
    def nnz(self) -> int:
        """How many entries there are, duplicates and stored zeros included."""
        return self._structure.nnz

    @property
    def device(self) -> str:
        return self._structure.device

    @property
    def dtype(self) -> Any:
        return self._values.dtype

    @property
    def values(self) -> Any:
        return self._values

    @property
    def indptr(self) -> Any:
        """The pattern's own int32 array, in the values' framework. It must not be written."""
        return self._structure.view("indptr", self._values)

    @property
    def indices(self) -> Any:
        """Each entry's column. As for `indptr`."""
        return self._structure.view("indices", self._values)

    @property
    def T(self) -> "Matrix":
        """The transpose. Its pattern is prepared once, and its values are a copy of the present ones."""
        structure = self._structure.transposed(self._values)
        return Matrix(structure, structure.reorder(self._values))

    def with_values(self, values: Any) -> "Matrix":
        """The same pattern, and everything prepared from it, with other values. They aren't copied."""
        return Matrix(self._structure, values)

    def to(self, device: object = None, dtype: object = None) -> "Matrix":
        """The matrix on another device, or with values of another dtype."""
        values = self._values if dtype is None else _arrays.cast(self._values, dtype)
        if device is None:
            return self.with_values(values)
        if _arrays.framework_of(values) == "torch":
            values = values.to(str(device))  # which knows what "cuda" means now
            device = values.device
        structure = Structure.of(self._prepared.to(device))
        return Matrix(structure, _arrays.move(values, structure.device))

    def to_dense(self) -> Any:
        """An array of the values' kind. Duplicates add up."""
        return _arrays.dense(self.shape, self.indptr, self.indices, self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        return csr, (self.indptr, self.indices, self._values, self.shape)

    def __repr__(self) -> str:
        size = f"{self.shape[0]}x{self.shape[1]}, {self.nnz} entries"
        return f"opsmith.sparse.Matrix({size}, {dtype_name(self.dtype)} on {self.device})"


def csr(indptr: Any, indices: Any, values: Any, shape: Sequence[int]) -> Matrix:
    """A matrix whose row `i` has the entries from `indptr[i]` up to `indptr[i + 1]`, in that order.

    The int32 or int64 indices are checked and copied, which waits for a GPU. Given another matrix's own
    `indptr` and `indices`, it does neither, and shares that matrix's pattern. `values` is not copied.
    """
    return Matrix(Structure.of(core.Pattern.from_csr(indptr, indices, *_sizes(shape))), values)


def coo(rows: Any, columns: Any, values: Any, shape: Sequence[int]) -> Matrix:
    """A matrix from each entry's row, column and value. They are sorted, and duplicates stay separate."""
    structure = Structure(*core.Pattern.from_coo(rows, columns, *_sizes(shape)))
    _expect_values(values, structure)
    return Matrix(Structure(structure.pattern), structure.reorder(values))


def matrix(source: Any) -> Matrix:
    """A matrix from a two-dimensional PyTorch sparse tensor or SciPy sparse matrix, of any layout.

    A CSR source shares its values. Booleans become float32, and integers float64.
    """
    if isinstance(source, Matrix):
        return source
    is_torch = _arrays.framework_of(source) == "torch"
    if not (str(source.layout).startswith("torch.sparse") if is_torch else hasattr(source, "tocoo")):
        raise TypeError(
            f"matrix: source is a {'dense ' * is_torch}{type(source).__name__}, but must be a PyTorch "
            "sparse tensor (see Tensor.to_sparse) or a SciPy sparse matrix"
        )
    if len(source.shape) != 2 or (is_torch and source.dense_dim()):
        raise ValueError(
            f"matrix: source has shape {list(source.shape)}, but must have two sparse dimensions"
        )
    return _from_torch(source) if is_torch else _from_scipy(source)


def _from_torch(source: Any) -> Matrix:
    if str(source.layout) == "torch.sparse_csr":
        return csr(source.crow_indices(), source.col_indices(), _floating(source.values()), source.shape)
    source = source.to_sparse_coo()
    if source.requires_grad:  # only the values of a coalesced tensor have a gradient
        source = source.coalesce()
    values = source.values() if source.is_coalesced() else source._values()
    return coo(source._indices()[0], source._indices()[1], _floating(values), source.shape)


def _from_scipy(source: Any) -> Matrix:
    if source.format == "csr":
        used = slice(max(int(source.indptr[-1]), 0))  # SciPy allows room to spare
        return csr(source.indptr, source.indices[used], _floating(source.data[used]), source.shape)
    source = source.tocoo()
    return coo(source.row, source.col, _floating(source.data), source.shape)


def _floating(values: Any) -> Any:
    name = dtype_name(values.dtype)
    if name == "bool" or "int" in name:
        return _arrays.cast(values, "float32" if name == "bool" else "float64")
    return values


def _sizes(shape: Sequence[int]) -> tuple[int, int]:
    try:
        rows, columns = map(operator.index, shape)
    except (TypeError, ValueError) as error:
        raise type(error)(f"shape is {shape!r}, but must be two integers") from None
    if not (0 <= rows <= _LARGEST_SIZE and 0 <= columns <= _LARGEST_SIZE):
        raise ValueError(f"shape is {shape!r}, but each size must be from 0 to {_LARGEST_SIZE}")
    return rows, columns


def _expect_values(values: Any, structure: Structure) -> None:
    if not hasattr(values, "__dlpack__"):
        raise TypeError(
            f"values has type {type(values).__name__}, but must be a tensor or array that supports DLPack"
        )
    if (dtype := dtype_name(values.dtype)) not in DTYPES:
        raise TypeError(f"values has dtype {dtype}, but must be one of {', '.join(DTYPES)}")
    if tuple(values.shape) != (structure.nnz,):
        raise ValueError(f"values has shape {list(values.shape)}, but there are {structure.nnz} entries")
    if (device := _arrays.device_of(values)) != structure.device:
        raise ValueError(f"values is on {device}, but the indices are on {structure.device}")
