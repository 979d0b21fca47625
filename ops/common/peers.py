"""What the families' baselines share."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opsmith._torch import compat

Converted = TypeVar("Converted")


def once_for_each_tensor(convert: Callable[..., Converted]) -> Callable[..., Converted]:
    """Caches a baseline's conversion by its first tensor, so that `bench` times no one's preparation."""
    made: Any = WeakIdKeyDictionary()

    def converted(key: Tensor, *others: Any) -> Converted:
        if key not in made:
            with compat.outside_dispatch_modes():  # Its steps don't make the baseline a fused one.
                made[key] = convert(key, *others)
        result: Converted = made[key]
        return result

    return converted
