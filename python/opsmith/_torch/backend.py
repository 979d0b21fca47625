"""`torch.compile(model, backend="opsmith")`."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.fx import Graph, GraphModule

from opsmith._runtime.usage import PartitionReport
from opsmith._torch import compat, direct_calls, lowering, modes
from opsmith._torch.partition import partition


def compile_graph(
    graph: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """The entry point. `mode` and `options` are Inductor's."""
    inductor = compat.InductorWrapper(mode, options, None)
    for hook, ours in _HOOKS.items():
        inductor.config[hook] = ours(inductor.config.get(hook, getattr(compat.inductor_config, hook)))
    compiled = inductor(graph, inputs)

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        if not modes.any_active():
            return compiled(*args)
        start = compat.next_sequence_number()
        outputs = compiled(*args)
        modes.attach_since(start, outputs)
        return outputs

    return run


class _Pass(compat.GraphPass):  # type: ignore[misc]
    """One of ours, after the one that the user gave Inductor for the same place."""

    def __init__(self, earlier: Callable[[Any], Any] | None) -> None:
        self._earlier = earlier

    def uuid(self) -> object:
        """Part of the key of Inductor's caches. None turns them off."""
        theirs = getattr(self._earlier, "uuid", lambda: None)() if self._earlier else ""
        sources = tuple(sorted(map(str, [*Path(__file__).parent.glob("*.py"), *lowering.FILES])))
        return None if theirs is None else (compat.hash_files(sources), theirs)


class _Partition(_Pass):
    """Inductor calls it on each forward and backward graph, once it has chosen what to save between them."""

    def __call__(self, graph: Graph) -> None:
        if self._earlier:
            self._earlier(graph)
        partition(graph, PartitionReport())


class _DirectCalls(_Pass):
    def __call__(self, steps: Any) -> Any:
        return direct_calls.shorten(self._earlier(steps) if self._earlier else steps)


_HOOKS = {"post_grad_custom_pre_pass": _Partition, "_pre_fusion_custom_pass": _DirectCalls}
