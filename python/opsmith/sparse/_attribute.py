"""What pruning and quantisation have done to each element of a tensor. It needs PyTorch only when used."""

import functools
import os
from typing import TYPE_CHECKING, Any

from opsmith._runtime.frameworks import dtype_name
from opsmith.sparse._files import load

if TYPE_CHECKING:
    import torch

_WIDTHS = (0, 8, 16, 32)


class Attribute:
    """For each element of a tensor, its width in bits: 8, 16 or 32, or 0 if it is pruned."""

    __slots__ = ("_bits",)

    def __init__(self, bits: Any) -> None:
        import torch

        given = as_tensor(bits, "Attribute: bits")
        if given.is_floating_point() or given.is_complex() or given.dtype == torch.bool:
            raise TypeError(f"Attribute: bits has dtype {dtype_name(given.dtype)}, but must hold integers")
        unknown = functools.reduce(torch.logical_and, (given != width for width in _WIDTHS))
        if unknown.any():
            raise ValueError(
                f"Attribute: bits holds {given[unknown][0].item()}, but a width is 8, 16, 32, or 0 if pruned"
            )
        self._bits = given.to("cpu", torch.uint8, copy=True)

    @classmethod
    def from_mask(cls, mask: Any, bits: int = 32) -> "Attribute":
        """The elements that are True or 1 are kept, with this width."""
        if not isinstance(bits, int) or bits not in _WIDTHS[1:]:
            raise ValueError(f"from_mask: bits is {bits!r}, but must be 8, 16 or 32")
        return cls(as_mask(mask, "from_mask: mask").byte() * bits)

    @classmethod
    def from_zeros(cls, tensor: Any) -> "Attribute":
        """Zeros are pruned. The other elements have their dtype's width, or 32 if that is more."""
        given = as_tensor(tensor, "from_zeros: tensor")
        return cls.from_mask(given != 0, min(8 * given.element_size(), 32))

    @classmethod
    def from_pruned(cls, module: "torch.nn.Module", name: str = "weight") -> "Attribute":
        """From the mask that `torch.nn.utils.prune` has put on one of a module's parameters."""
        if (mask := getattr(module, f"{name}_mask", None)) is None:
            raise ValueError(
                f"from_pruned: torch.nn.utils.prune hasn't pruned {name!r} of {type(module).__name__}"
            )
        return cls.from_mask(mask, min(8 * getattr(module, name).element_size(), 32))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], bits: int = 32) -> "Attribute":
        """The entries of an .smtx file, or of any other that `sparse.load` reads, are kept."""
        import numpy

        matrix = load(path)
        return cls.from_mask(matrix.with_values(numpy.ones(matrix.nnz, numpy.float32)).to_dense() > 0, bits)

    @property
    def bits(self) -> "torch.Tensor":
        """A copy, as uint8 on the host."""
        return self._bits.clone()

    @property
    def mask(self) -> "torch.Tensor":
        """True for the elements that are kept."""
        return self._bits > 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._bits.shape)

    def __repr__(self) -> str:
        counts = ((width, int((self._bits == width).sum())) for width in _WIDTHS)
        parts = (f"{count} {f'of {width} bits' if width else 'pruned'}" for width, count in counts if count)
        return f"opsmith.sparse.Attribute({', '.join([str(list(self.shape)), *parts])})"


def as_mask(mask: Any, what: str) -> "torch.Tensor":
    """Booleans on the host, from an Attribute, booleans, or the zeros and ones of PyTorch's pruning."""
    if isinstance(mask, Attribute):
        return mask.mask
    given = as_tensor(mask, what).cpu()
    if given.is_complex() or ((given != 0) & (given != 1)).any():
        raise TypeError(
            f"{what} has dtype {dtype_name(given.dtype)}, but must be bool, or hold only real zeros and ones"
        )
    return given != 0


def as_attribute(mask: Any, what: str) -> Attribute:
    return mask if isinstance(mask, Attribute) else Attribute.from_mask(as_mask(mask, what))


def as_tensor(array: Any, what: str) -> "torch.Tensor":
    import numpy
    import torch

    if isinstance(array, torch.Tensor):
        return array.detach().to_dense()
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{what} has type {type(array).__name__}, but must be a tensor or an array")
    # PyTorch has no negative strides.
    return torch.utils.dlpack.from_dlpack(array.copy() if isinstance(array, numpy.ndarray) else array)
