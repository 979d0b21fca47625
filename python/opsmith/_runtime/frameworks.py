"""What the engine needs to know of each array framework. None is imported until one of its arrays is seen."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Dims = tuple[int, ...]
#: (shape, strides, dtype) -> a new array
Empty = Callable[[Dims, Dims, Any], Any]


@dataclass(frozen=True)
class Adapter:
    """How to use one framework's arrays. Whatever is None, Opsmith supplies itself or does without."""

    writable: bool = True
    #: (array, will_write) -> the same values in plain memory. A ValueError continues the argument's name.
    resolve: Callable[[Any, bool], Any] | None = None
    #: device index -> cudaStream_t
    current_stream: Callable[[int], int] | None = None
    #: Whether memory that is allocated while that stream is captured is set aside for the graph.
    has_graph_pools: bool = False
    empty_on_cpu: Empty | None = None
    empty_on_gpu: Empty | None = None  #: on the current one
    #: For a framework whose current GPU may differ from CUDA's: its index, and (index, *Empty's) -> an array
    current_device: Callable[[], int] | None = None
    empty_on_other_gpu: Callable[[int, Dims, Dims, Any], Any] | None = None
    #: A dtype's name -> what the allocators take
    dtype: Callable[[str], Any] = str
    #: opsmith.Tensor -> the framework's array, where it can't allocate
    adopt: Callable[[Any], Any] | None = None
    mark_written: Callable[[Any], None] | None = None
    deterministic: Callable[[], bool] | None = None
    #: "matmul" or "conv" -> whether float32 may be rounded to TF32 there
    allows_tf32: Callable[[str], bool] | None = None


def adapter_for(array_type: type) -> Adapter:
    packages = {base.__module__.partition(".")[0] for base in array_type.__mro__}
    makers = {"torch": _torch, "cupy": _cupy, "numpy": _numpy, "jax": _jax, "jaxlib": _jax}
    for package, make in makers.items():
        if package in packages:
            return make()
    if "opsmith" in packages:
        return Adapter()
    home = sys.modules.get(array_type.__module__.partition(".")[0])
    return Adapter(adopt=getattr(array_type, "from_dlpack", None) or getattr(home, "from_dlpack", None))


def torch_device_index() -> int | None:
    """PyTorch's current GPU, if it uses any. It puts off telling CUDA of a GPU that has no context yet."""
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None


def current_streams(index: int) -> list[int]:
    """The current streams on one GPU, of the frameworks that are in use."""
    streams = []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        from opsmith._torch import compat

        streams.append(compat.current_raw_stream(index))
    if cupy := sys.modules.get("cupy"):
        streams.append(cupy.cuda.get_current_stream(index).ptr)
    return streams


def dtype_name(dtype: object) -> str:
    """ "float32" for that name, `torch.float32`, `np.float32`, `np.dtype("f4")` or `jnp.float32`."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def _torch() -> Adapter:
    import torch

    from opsmith._torch import compat

    def empty_on_other_gpu(index: int, shape: Dims, strides: Dims, dtype: torch.dtype) -> Any:
        with torch.cuda.device(index):
            return compat.empty_strided_cuda(shape, strides, dtype)

    def resolve(tensor: torch.Tensor, will_write: bool) -> torch.Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError("requires a gradient, which would be lost: detach it, or use torch.no_grad()")
        if will_write and (tensor.is_neg() or tensor.is_conj()):
            raise ValueError("has a lazy negative or conjugate bit, so it can't be written")
        return tensor.detach().resolve_conj().resolve_neg()

    return Adapter(
        resolve=resolve,
        current_stream=lambda index: torch.cuda.current_stream(index).cuda_stream,
        has_graph_pools=True,
        # Inductor's allocators skip the dispatcher, which would be a fifth of a small call's time.
        empty_on_cpu=compat.empty_strided_cpu,
        empty_on_gpu=compat.empty_strided_cuda,
        current_device=compat.current_gpu if torch.version.cuda else None,
        empty_on_other_gpu=empty_on_other_gpu,
        dtype=lambda name: getattr(torch, name),
        mark_written=torch.autograd.graph.increment_version,
        deterministic=compat.is_deterministic,
        allows_tf32=lambda setting: compat.fp32_precision("cuda", setting) == "tf32",
    )


def _strided_allocator(module: Any) -> Empty:
    """For NumPy or CuPy: a dense array, its axes permuted into the order of the strides."""

    def empty(shape: Dims, strides: Dims, dtype: str) -> Any:
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        array = module.empty([shape[axis] for axis in order], dtype)
        is_row_major = order == sorted(order)
        return array if is_row_major else array.transpose([order.index(i) for i in range(len(shape))])

    return empty


def _cupy() -> Adapter:
    import cupy

    return Adapter(
        current_stream=lambda index: cupy.cuda.get_current_stream(index).ptr,
        empty_on_gpu=_strided_allocator(cupy),
    )


def _numpy() -> Adapter:
    import numpy

    return Adapter(empty_on_cpu=_strided_allocator(numpy))


def _jax() -> Adapter:
    import jax.dlpack

    return Adapter(writable=False, adopt=jax.dlpack.from_dlpack)
