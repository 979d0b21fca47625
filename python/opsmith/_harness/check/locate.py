"""Says where the wrong elements lie."""

import torch
from torch.nn import functional

from opsmith._harness.check.result import ErrorMap

HUGE = 1e9  # It stands for an infinite ratio, which JSON can't hold.
_TILES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_MAP_SIZE = (12, 32)


def locate(wrong: torch.Tensor) -> str:
    count, total = int(wrong.sum()), wrong.numel()
    if count == total:
        return "every element"
    phrases = []
    for axis, size in enumerate(wrong.shape):
        places = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        if len(places) < size:
            phrases.append(_along(places, size, *_names(axis, wrong.dim())))
    return f"{', and '.join(phrases) or 'scattered'} ({count:,} of {total:,} elements)"


def error_map(ratio: torch.Tensor) -> ErrorMap:
    """Returns the worst ratio in each cell of a small grid over the last two dimensions."""
    plane = torch.atleast_2d(ratio).clamp(max=HUGE).float()
    plane = plane.reshape(-1, *plane.shape[-2:]).amax(0, keepdim=True)
    for cells in reversed(_MAP_SIZE):  # A GPU pools far faster by one dimension at a time.
        plane = functional.adaptive_max_pool1d(plane, min(cells, plane.shape[-1])).mT
    return tuple(tuple(round(cell, 3) for cell in row) for row in plane[0].tolist())


def _names(axis: int, rank: int) -> tuple[str, str]:
    if axis >= rank - 2:
        return "element" if rank == 1 else "column" if axis == rank - 1 else "row", ""
    return ("batch", "") if rank == 3 else ("slice", f" of dimension {axis}")


def _along(places: list[int], size: int, noun: str, suffix: str) -> str:
    nouns = noun + ("es" if noun == "batch" else "s")

    def some(count: int) -> str:
        return noun if count == 1 else f"{count} {nouns}"

    first, last, count = places[0], places[-1], len(places)
    unbroken = last - first + 1 == count
    if unbroken and last == size - 1:
        tile = next((tile for tile in reversed(_TILES[2:]) if first % tile == 0 and count < tile), None)
        return f"last {some(count)}{suffix}" + (f", past the last whole {tile}-{noun} tile" if tile else "")
    if unbroken and first == 0:
        return f"first {some(count)}{suffix}"
    for tile in _TILES:
        within = sorted({place % tile for place in places})
        low, high = within[0], within[-1]
        in_every_tile = count == size // tile * len(within) + sum(place < size % tile for place in within)
        if tile >= size or high - low + 1 != len(within) or not in_every_tile:
            continue
        each = f"of each {tile}-{noun} tile{suffix}"
        if high == tile - 1 or low == 0:
            return f"{'first' if low == 0 else 'last'} {some(len(within))} {each}"
        if not unbroken:
            return f"{noun} {low} {each}" if low == high else f"{nouns} {low} to {high} {each}"
    if unbroken:
        return f"{noun} {first}{suffix}" if count == 1 else f"{nouns} {first} to {last}{suffix}"
    listed = ", ".join(map(str, places[:6]))
    return f"{nouns} {listed}{f' and {count - 6} more' if count > 6 else ''}{suffix}"
