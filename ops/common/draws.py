"""What the families share to draw problems for `opsmith bench --draw`."""

from collections.abc import Iterable
from random import Random

import torch

#: The dtypes that models run in.
USUAL = (torch.bfloat16, torch.float16, torch.float32)
#: Hidden sizes of well-known transformers.
WIDTHS = (256, 384, 512, 768, 1024, 1280, 1536, 2048, 2560, 3072, 4096, 5120)
#: A problem's operands and result stay within this many elements, since its reference runs in float64.
_MOST_ELEMENTS = 2**28


def log_uniform(chance: Random, low: int, high: int) -> int:
    """Draws an integer from `low` to `high`, as likely to lie in one octave as in another."""
    return min(int(low * ((high + 1) / low) ** chance.random()), high)


def batch_size(chance: Random, most: int, elements: Iterable[int], shared: int = 0) -> int:
    """Draws a count of items that fits in memory, given each tensor's elements for one, and the weights'."""
    return log_uniform(chance, 1, max(min(most, (_MOST_ELEMENTS - shared) // sum(elements)), 1))
