"""`torch.compile(model, backend="opsmith")`, and the report on what it would do."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._C._dynamo.eval_frame import reset_code
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx import Graph, GraphModule

from opsmith._reports import PartitionReport
from opsmith._torch import direct_calls, inheritance
from opsmith._torch.partition import Partitioner


def compile_graph(
    graph: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """The entry point. `mode` and `options` are Inductor's."""
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    for hook, ours in _HOOKS.items():
        inductor.config[hook] = ours(inductor.config.get(hook, getattr(inductor_config, hook)))
    compiled = inductor(graph, inputs)

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        if not inheritance.any_to_bequeath():
            return compiled(*args)
        start = torch._C._autograd._get_sequence_nr()
        outputs = compiled(*args)
        inheritance.bequeath_since(start, outputs)
        return outputs

    return run


class _Pass(CustomGraphPass):
    """One of ours, after the one that the user gave Inductor for the same place."""

    def __init__(self, earlier: Callable[[Any], Any] | None) -> None:
        self._earlier = earlier

    def uuid(self) -> object:
        """Part of the key of Inductor's caches. None turns them off."""
        theirs = getattr(self._earlier, "uuid", lambda: None)() if self._earlier else ""
        sources = tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))
        return None if theirs is None else (get_hash_for_files(sources), theirs)


class _Partition(_Pass):
    """Inductor calls it on each forward and backward graph, once it has chosen what to save between them."""

    def __call__(self, graph: Graph) -> None:
        if self._earlier:
            self._earlier(graph)
        _partition(graph, PartitionReport())


class _DirectCalls(_Pass):
    def __call__(self, steps: Any) -> Any:
        return direct_calls.shorten(self._earlier(steps) if self._earlier else steps)


_HOOKS = {"post_grad_custom_pre_pass": _Partition, "_pre_fusion_custom_pass": _DirectCalls}


def _partition(graph: Graph, report: PartitionReport, *, backward: bool = False) -> None:
    if fake_mode := detect_fake_mode([node.meta.get("val") for node in graph.nodes]):
        with fake_mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
            Partitioner(graph, report, backward=backward).run()


def report_on(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> PartitionReport:
    report, compiled_code = PartitionReport(), set()
    model = model._orig_mod if isinstance(model, OptimizedModule) else model

    def in_place_of_inductor(
        module: GraphModule, _inputs: object, is_backward: bool = False, **_: Any
    ) -> Any:
        view_to_reshape(module)
        module.recompile()
        _partition(copy.deepcopy(module.graph), report, backward=is_backward)
        return make_boxed_func(module)

    def backend(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        compiled_code.add(InstructionTranslator.current_tx().f_code)
        with autograd_config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True):
            return compile_fx(graph, inputs, inner_compile=in_place_of_inductor)

    # The model must run, since Python between its graphs may depend on their results. It leaves no trace.
    buffers = [(each, each.clone()) for each in model.buffers()] if isinstance(model, torch.nn.Module) else []
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            torch.compile(model, backend=backend, dynamic=False)(*args, **kwargs)
    finally:
        for buffer, saved in buffers:
            buffer.data.copy_(saved)
        # Dynamo compiles a function only a few times, and these times would count.
        for code in compiled_code:
            reset_code(code)
    return report
