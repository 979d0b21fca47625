"""Times operators against their peers. PyTorch is imported only once something is timed."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opsmith._harness.bench.results import Record


def bench(
    target: object = None,
    arguments: Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    like: object = None,
    examples: Sequence[Any] | None = None,
    backward: bool = False,
    precision: str | None = None,
    against: Mapping[str, Callable[..., Any]] | str | os.PathLike[str] | None = None,
    kernel: str | Sequence[str] = (),
    workloads: str | os.PathLike[str] | None = None,
    groups: str | Sequence[str] = (),
    shapes: str | Sequence[str] = (),
    dtypes: Sequence[object] = (),
    device: object = None,
    cache: str = "cold",
    tune: bool | None = None,
    compile: bool | None = None,
    rounds: int = 15,
    seed: int = 0,
    flops: float | None = None,
    bytes: float | None = None,
    draw: int | None = None,
) -> Record:
    """Times `target` against its peers, and checks what it timed. Print the result for the tables.

    `target` is an operator, its name or its path, a workload file, or any callable. Its cases are the one
    call with these `arguments` (PyTorch tensors, which are only copied), or `shapes` as `--shape` takes them,
    or the `groups` of the `workloads` file, or else the benchmarks of its spec.

    With `like` and `examples`, a function is timed against its reference, as `check` takes them. `backward`
    times the forward and backward passes together. `precision` is the one that every case allows.

    `against` replaces the peers: callables by name, or the path of an older version of the target's source.
    Each `kernel`, a name or a family, is also timed alone. Unless `tune` is False, problems without a stored
    winner are tuned. `compile` says whether `torch.compile` is a peer of fused cases; by default it is on a
    GPU. `flops` and `bytes` state the work of a plain callable.

    `draw` times that many problems, which `seed` draws from the target's spec, or without a target from a mix
    of products and convolutions. `tune` and `compile` are then off by default, so that untuned dispatch meets
    eager PyTorch.
    """
    options = dict(locals())
    options |= {name: _several(options[name]) for name in ("kernel", "groups", "shapes", "dtypes")}
    from opsmith._harness.bench.draw_session import DrawSession
    from opsmith._harness.bench.session import Session

    if draw is not None:
        return DrawSession(**options).run()
    del options["draw"]
    return Session(**options).run()


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
