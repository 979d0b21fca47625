"""The arrays that a matrix goes back to at each call, because a copy of them would go stale."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from opsmith._runtime import arrays
from opsmith._runtime.native import core


def is_learnt(array: Any) -> bool:
    """A frozen parameter counts too, since it may be loaded or thawed later."""
    return arrays.framework_of(array) == "torch" and (
        array.requires_grad or isinstance(array, sys.modules["torch"].nn.Parameter)
    )


def csr_arrays(tensor: Any) -> tuple[Any, Any, Any]:
    """A sparse tensor's `indptr`, `indices` and values, with their gradient."""
    if str(tensor.layout) == "torch.sparse_csr":
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    tensor = tensor.to_sparse_coo().coalesce()
    rows, columns = tensor.indices()
    return arrays.indptr_of(rows, tensor.shape[0]), columns, tensor.values()


@dataclass
class SparseSource:
    """A sparse tensor. An operation in place may give it other entries, in the memory of the old ones."""

    tensor: Any
    pattern: tuple[Any, Any]
    #: A view of its values, unless they need a gradient. A graph can read this, but no sparse tensor.
    shared: Any = None
    _checked_version: int | None = None

    @property
    def dtype(self) -> Any:
        return (self.tensor if self.shared is None else self.shared).dtype

    def read(self) -> Any:
        if self.shared is None:
            return self._checked_values()
        if not sys.modules["torch"].compiler.is_dynamo_compiling():
            version = None if self.tensor.is_inference() else self.tensor._version
            if (version is None or version != self._checked_version) and arrays.may_wait(self.shared):
                self._checked_values()
                self._checked_version = version
        return self.shared

    def _checked_values(self) -> Any:
        *pattern, values = csr_arrays(self.tensor)
        if arrays.may_wait(values) and not all(map(arrays.equal, pattern, self.pattern)):
            raise ValueError(
                "the sparse tensor that this matrix was made from has other entries by now: make a new matrix"
            )
        return values


@dataclass(frozen=True)
class UnsortedSource:
    """NumPy's CSR arrays with unsorted rows. If they are SciPy's, even reading its matrix may sort them."""

    indices: Any
    values: Any
    sorted_forms: tuple[Any, ...]  #: what `indices` would then begin with

    @classmethod
    def of(cls, indptr: Any, indices: Any, values: Any, shape: tuple[int, int]) -> "UnsortedSource | None":
        """None if sorting would change nothing."""
        import scipy.sparse

        pattern = scipy.sparse.csr_array((indices >= 0, indices, indptr), shape, copy=True)
        if pattern.has_canonical_format:
            return None
        in_order = pattern.sorted_indices().indices
        pattern.sum_duplicates()
        forms = (form for form in (in_order, pattern.indices) if (indices[: len(form)] != form).any())
        return cls(indices, values, tuple(forms))

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def read(self) -> Any:
        torch = sys.modules.get("torch")
        if not (torch and torch.compiler.is_dynamo_compiling()) and any(
            (self.indices[: len(form)] == form).all() for form in self.sorted_forms
        ):
            raise ValueError(
                "the arrays that this matrix was made from have been sorted in place, so its values don't "
                "match its entries: make a new matrix, or use sparse.matrix, which copies SciPy's values"
            )
        return self.values


@dataclass(frozen=True)
class Learnt:
    """Values that are gathered from a parameter at each call, so that each has its own autograd graph."""

    source: Any  #: a dense tensor or a SparseSource
    entries: int
    order: Any = None  #: where in the source each value is
    dtypes: tuple[Any, ...] = ()  #: what it is cast to, in turn

    @property
    def dtype(self) -> Any:
        return self.dtypes[-1] if self.dtypes else self.source.dtype

    def read(self, device: str) -> Any:
        values = self.source.read() if isinstance(self.source, SparseSource) else self.source
        arrays.expect_entries(values, self.entries)
        if not sys.modules["torch"].compiler.is_dynamo_compiling():
            values = self._in_graph(values)
        values = values.to(device)
        for dtype in self.dtypes:
            values = values.to(dtype)
        return values if self.order is None else values.index_select(0, self.order)

    def _in_graph(self, values: Any) -> Any:
        """Gives a trace its own tensor for the parameter, and has a CUDA graph keep the order."""
        if core.is_traced():
            from opsmith._runtime.tracing import as_traced

            return as_traced(values)
        if self.order is not None and self.order.is_cuda:
            core.keep_for_capture(self.order)
        return values

    def reordered(self, order: Any) -> "Learnt":
        with arrays.outside_inference_mode():
            return replace(self, order=order if self.order is None else self.order.index_select(0, order))

    def to(self, device: str, dtype: Any) -> "Learnt":
        with arrays.outside_inference_mode():
            order = None if self.order is None else self.order.to(device)
        dtypes = self.dtypes if dtype is None else (*(x for x in self.dtypes if x != dtype), dtype)
        return replace(self, order=order, dtypes=dtypes)
