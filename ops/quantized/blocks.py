"""The block of elements that share a scale, as users give it."""

from typing import Any

Block = tuple[int | None, int | None]


def sizes_of(block: Block, shape: Any) -> tuple[int, int]:
    """None stands for the whole dimension."""
    if not isinstance(block, tuple | list) or len(block) != 2 or not all(map(_is_size, block)):
        raise ValueError(f"block is {block!r}, but must be (rows, columns), each at least 1 or None")
    rows, columns = (1, 1, *shape)[-2:]
    return block[0] or max(rows, 1), block[1] or max(columns, 1)


def _is_size(size: object) -> bool:
    return size is None or (isinstance(size, int) and size > 0)
