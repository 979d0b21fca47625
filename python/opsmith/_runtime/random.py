"""Seeded data, with the same bits on the host and on a GPU."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from opsmith._runtime import arrays
from opsmith._runtime.native import core

Array = TypeVar("Array")
Distribution = Literal["uniform", "normal", "small_integers", "wide_exponents", "special_values", "constant"]

# In the order of the engine's Distribution::Kind, each with its parameters' defaults.
_PARAMETERS: dict[str, dict[str, float]] = {
    "uniform": {"low": 0, "high": 1},
    "normal": {"mean": 0, "deviation": 1},
    "small_integers": {"low": -2, "high": 2},
    "wide_exponents": {"low": -1022, "high": 1023},
    "special_values": {"share": 0.25},
    "constant": {"value": 0},
}


def fill(
    tensor: Array, distribution: Distribution = "normal", *, seed: int = 0, **parameters: float
) -> Array:
    """Fills any framework's array and returns it. The values don't depend on its device or strides.

    Parameters: `low` and `high` for "uniform" (0, 1), "small_integers" (-2, 2, both included) and
    "wide_exponents" (binary exponents; the dtype's whole range); `mean` and `deviation` for "normal";
    `share` for "special_values" (0.25); `value` for "constant".
    """
    if distribution not in _PARAMETERS:
        raise ValueError(f"distribution is {distribution!r}, which is not one of {', '.join(_PARAMETERS)}")
    defaults = _PARAMETERS[distribution]
    for name, value in parameters.items():
        if name not in defaults:
            raise TypeError(f"{distribution} has no parameter {name!r}: it takes {' and '.join(defaults)}")
        if not hasattr(value, "__float__"):
            raise TypeError(f"{name} is {value!r}, but must be a real number")
    if not isinstance(seed, int) or not 0 <= seed < 2**64:
        raise ValueError(f"seed is {seed!r}, but must be an integer from 0 to 2**64 - 1")
    if arrays.varies(tensor):  # A trace wouldn't see the engine write it.
        like: Any = tensor
        drawn = generate(like.shape, like.dtype, distribution, seed=seed, device=like.device, **parameters)
        like.copy_(arrays.adopt(drawn, "torch"))
        return tensor
    first, second, *_ = *(defaults | parameters).values(), 0
    core.fill(tensor, list(_PARAMETERS).index(distribution), float(first), float(second), seed)
    return tensor


def generate(
    shape: Sequence[int],
    dtype: object = "float32",
    distribution: Distribution = "normal",
    *,
    seed: int = 0,
    device: object = "cpu",
    **parameters: float,
) -> core.Tensor:
    """A new `Tensor`, filled as `fill` does."""
    return fill(core.Tensor.empty(shape, dtype, device), distribution, seed=seed, **parameters)
