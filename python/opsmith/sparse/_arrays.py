"""The little that a sparse matrix does with its values, in whichever framework holds them."""

import importlib
import sys
from typing import Any

from opsmith._frameworks import dtype_name
from opsmith._native import core

_MODULES = {"torch": "torch", "numpy": "numpy", "cupy": "cupy", "jax": "jax.numpy", "jaxlib": "jax.numpy"}
_DLPACK_GPUS = (2, 13)  # CUDA's own memory, and managed memory


def framework_of(array: object) -> str:
    """The module that makes arrays of this kind. Empty for `opsmith.Tensor` and unknown kinds."""
    packages = (base.__module__.partition(".")[0] for base in type(array).__mro__)
    return next((_MODULES[package] for package in packages if package in _MODULES), "")


def may_meet_torch(array: object) -> bool:
    return framework_of(array) in ("torch", "numpy") and sys.modules.get("torch") is not None


def device_of(array: Any) -> str:
    if framework_of(array) == "torch":
        return str(array.device)
    kind, index = array.__dlpack_device__()
    return f"cuda:{index}" if kind in _DLPACK_GPUS else "cpu"


def adopt(tensor: core.Tensor, framework: str) -> Any:
    return importlib.import_module(framework).from_dlpack(tensor) if framework else tensor


def cast(array: Any, dtype: object) -> Any:
    name, framework = core.Tensor.empty([0], dtype).dtype, framework_of(array)
    if name == dtype_name(array.dtype):
        return array
    if framework == "torch":
        return array.to(getattr(sys.modules["torch"], name))
    if name == "bfloat16" and framework != "jax.numpy":
        import torch

        return torch.from_dlpack(array).bfloat16()  # type: ignore[attr-defined]
    if framework:
        return array.astype(name)
    return core.Tensor.from_dlpack(on_host(array).astype(name)).to(device_of(array))


def on_host(array: Any) -> Any:
    return adopt(core.Tensor.from_dlpack(array).to("cpu"), "numpy")


def move(array: Any, device: str) -> Any:
    framework = framework_of(array)
    if device == device_of(array):
        return array
    if framework == "torch":
        return array.to(device)
    # NumPy has no GPU arrays, and CuPy no others.
    if framework == "numpy":
        torch = sys.modules.get("torch")
        framework = "torch" if torch and torch.cuda.is_available() else ""
    elif framework == "cupy" and device == "cpu":
        framework = "numpy"
    return adopt(core.Tensor.from_dlpack(array).to(device), framework)


def dense(shape: tuple[int, int], indptr: Any, indices: Any, values: Any) -> Any:
    """Duplicates add up."""
    if not (framework := framework_of(values)):
        return core.Tensor.from_dlpack(dense(shape, *map(on_host, (indptr, indices, values)))).to(
            device_of(values)
        )
    module = importlib.import_module(framework)
    if framework == "torch":
        rows = module.repeat_interleave(indptr.diff(), output_size=len(indices))
        return values.new_zeros(shape).index_put((rows, indices), values, accumulate=True)
    rows = module.searchsorted(indptr, module.arange(len(indices)), side="right") - 1
    result = module.zeros_like(values, shape=shape)
    if framework == "jax.numpy":
        return result.at[rows, indices].add(values)
    module.add.at(result, (rows, indices), values)
    return result
