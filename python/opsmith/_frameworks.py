"""What the engine needs to know of each array framework. None is imported until one of its arrays is seen."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Adapter:
    """A framework's habits. Whatever is None, Opsmith supplies itself or does without."""

    writable: bool = True
    #: (array, will_write) -> the same values in plain memory. A ValueError continues the argument's name.
    resolve: Callable[[Any, bool], Any] | None = None
    #: device index -> cudaStream_t
    current_stream: Callable[[int], int] | None = None
    #: (shape, strides, dtype name, on the current GPU) -> a new array
    empty: Callable[[Dims, Dims, str, bool], Any] | None = None
    #: opsmith.Tensor -> the framework's array, where it has no `empty`
    adopt: Callable[[Any], Any] | None = None
    mark_written: Callable[[Any], None] | None = None
    deterministic: Callable[[], bool] | None = None
    #: "matmul" or "conv" -> whether float32 may be rounded to TF32 there
    allows_tf32: Callable[[str], bool] | None = None


def adapter_for(array_type: type) -> Adapter:
    packages = {base.__module__.partition(".")[0] for base in array_type.__mro__}
    for package, make in (
        ("torch", _torch),
        ("cupy", _cupy),
        ("numpy", _numpy),
        ("jax", _jax),
        ("jaxlib", _jax),
    ):
        if package in packages:
            return make()
    if "opsmith" in packages:
        return Adapter()
    home = sys.modules.get(array_type.__module__.partition(".")[0])
    return Adapter(adopt=getattr(array_type, "from_dlpack", None) or getattr(home, "from_dlpack", None))


def dtype_name(dtype: object) -> str:
    """ "float32" for that name, `torch.float32`, `np.float32`, `np.dtype("f4")` or `jnp.float32`."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def _torch() -> Adapter:
    import torch

    # Inductor's allocators skip the dispatcher, which would be a fifth of a small call's time.
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    on_cpu = getattr(guards, "_empty_strided_cpu", None)
    on_gpu = getattr(guards, "_empty_strided_cuda", None)

    def empty(shape: Dims, strides: Dims, dtype: str, cuda: bool) -> Any:
        if allocate := on_gpu if cuda else on_cpu:
            return allocate(shape, strides, getattr(torch, dtype))
        return torch.empty_strided(
            shape, strides, dtype=getattr(torch, dtype), device="cuda" if cuda else "cpu"
        )

    def resolve(tensor: torch.Tensor, will_write: bool) -> torch.Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError("requires a gradient, which would be lost: detach it, or use torch.no_grad()")
        if will_write and (tensor.is_neg() or tensor.is_conj()):
            raise ValueError("has a lazy negative or conjugate bit, so it can't be written")
        return tensor.detach().resolve_conj().resolve_neg()

    return Adapter(
        resolve=resolve,
        current_stream=lambda index: torch.cuda.current_stream(index).cuda_stream,
        empty=empty,
        mark_written=torch.autograd.graph.increment_version,
        deterministic=torch._C._get_deterministic_algorithms,
        allows_tf32=lambda setting: torch._C._get_fp32_precision_getter("cuda", setting) == "tf32",
    )


def _strided_allocator(module: Any) -> Callable[[Dims, Dims, str, bool], Any]:
    """An `empty` for NumPy or CuPy: a dense array, its axes permuted into the order of the strides."""

    def empty(shape: Dims, strides: Dims, dtype: str, _cuda: bool) -> Any:
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        array = module.empty([shape[axis] for axis in order], dtype)
        return (
            array if order == sorted(order) else array.transpose([order.index(i) for i in range(len(shape))])
        )

    return empty


def _cupy() -> Adapter:
    import cupy

    return Adapter(
        current_stream=lambda index: cupy.cuda.get_current_stream(index).ptr, empty=_strided_allocator(cupy)
    )


def _numpy() -> Adapter:
    import numpy

    return Adapter(empty=_strided_allocator(numpy))


def _jax() -> Adapter:
    import jax.dlpack

    return Adapter(writable=False, adopt=jax.dlpack.from_dlpack)
