"""An operator under `torch.vmap`: one call for the whole batch where a rule gives one, or else a loop."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from opsmith._torch.operator import TorchOperator
from opsmith._torch.shapes import output_layouts
from opsmith._torch.signature import Arguments, as_result, as_tuple


def call(entry: TorchOperator, info: Any, dims: Sequence[Any], *packed: Any) -> tuple[Any, Any]:
    signature, size = entry.signature, info.batch_size
    arguments = signature.unpack(packed)
    batched = {slot: dim for slot, dim in zip(signature.slots, dims, strict=False) if isinstance(dim, int)}
    arguments |= {name: arguments[name].movedim(dim, 0) for name, dim in batched.items()}
    expect_batched(entry, signature.mutated, arguments.keys() - batched)

    # One member is validated first, since the batch's call could accept what a member's doesn't.
    members = {name: arguments[name].new_empty(arguments[name].shape[1:]) for name in batched}
    layouts = output_layouts(entry, arguments | members)
    if size == 0:
        like = arguments[next(iter(batched))]
        results = [like.new_empty(0, *shape, dtype=dtype) for shape, _, dtype in layouts]
    elif whole := _as_one_call(entry, arguments, batched, [shape for shape, _, _ in layouts]):
        made = zip(signature.results(entry(whole)).values(), layouts, strict=True)
        results = [result.reshape(size, *shape) for result, (shape, _, _) in made]
    else:
        return loop(entry.overload, size, dims, packed)
    return as_result(results), 0 if results else None


def expect_batched(entry: TorchOperator, written: Collection[str], unbatched: Collection[str]) -> None:
    for name in written:
        if name in unbatched:
            raise ValueError(f"{entry.name}: {name} must be batched, since an input is")


def loop(overload: Any, size: int, dims: Sequence[Any], packed: Sequence[Any]) -> tuple[Any, Any]:
    """Makes one call for each member of the batch, and returns what a `vmap` rule does."""
    pairs = list(zip(packed, dims, strict=False))
    members = ([x.select(dim, i) if isinstance(dim, int) else x for x, dim in pairs] for i in range(size))
    each = [as_tuple(overload(*member)) for member in members]
    results = [torch.stack(outputs) for outputs in zip(*each, strict=True)]
    return as_result(results), 0 if results else None


def _as_one_call(
    entry: TorchOperator, arguments: Arguments, batched: Collection[str], shapes: Sequence[Sequence[int]]
) -> Arguments | None:
    if rule := entry.rules.vmap:
        return rule(arguments, batched)
    declared = [name for name in entry.signature.batched if name in arguments]
    if arguments.keys() & entry.signature.mutated or not set(batched) <= set(declared):
        return None
    size = arguments[next(iter(batched))].shape[0]
    whole = {name: arguments[name] for name in declared}
    whole |= {name: x.expand(size, *x.shape) for name, x in whole.items() if name not in batched}
    items = [x.shape[1:2] for x in whole.values()] + [shape[:1] for shape in shapes]
    if not all(len(count) == 1 and count[0] == items[0][0] for count in items):
        return None  # An input is broadcast.
    return arguments | {name: x.flatten(0, 1) for name, x in whole.items()}
