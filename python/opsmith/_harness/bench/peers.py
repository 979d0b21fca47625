"""PyTorch as a rival: a spec's functions, at the precision that the case asks of Opsmith."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from opsmith._harness.bench.accuracy import Expected
from opsmith._harness.bench.operands import Arguments
from opsmith._harness.bench.race import Contender
from opsmith._runtime.native import core
from opsmith._spec.discovery import arguments_for, call_with
from opsmith._spec.operand import torch_dtype
from opsmith._torch import compat
from opsmith.sparse._matrix import Matrix
from opsmith.spec import Spec

_MOVES = {"clone", "copy_", "_to_copy", "_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty"}


def _assign(owner: object, name: str, value: object) -> None:
    # Importing PyTorch's test utilities freezes its flags, against changes that aren't undone.
    with torch.backends.__allow_nonbracketed_mutation():
        setattr(owner, name, value)


@contextmanager
def _set(*settings: tuple[object, str, object]) -> Iterator[None]:
    with ExitStack() as undo:
        for owner, name, value in settings:
            if (before := getattr(owner, name)) != value:
                undo.callback(_assign, owner, name, before)
                _assign(owner, name, value)
        yield


def at_precision(precision: str) -> AbstractContextManager[None]:
    """PyTorch at its fastest for one of Opsmith's precisions."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    float32 = "ieee" if precision == "highest" else "tf32"
    return _set(
        (cudnn, "benchmark", True),
        (cudnn.conv, "fp32_precision", float32),  # type: ignore[attr-defined]
        (matmul, "fp32_precision", float32),
        (matmul, "allow_fp16_accumulation", precision == "fp16"),
        (matmul, "allow_fp16_reduced_precision_reduction", precision == "fp16"),
        (matmul, "allow_bf16_reduced_precision_reduction", precision == "fp16"),
    )


class _StageCounter(compat.DispatchMode):  # type: ignore[misc]
    stages = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares the seconds that importing it takes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.stages += not func.is_view and func.overloadpacket.__name__ not in _MOVES
        return func(*args, **(kwargs or {}))


class Peers:
    """What PyTorch makes of one case."""

    def __init__(self, spec: Spec, operator: core.Operator, arguments: Arguments) -> None:
        kinds = {parameter["name"]: parameter["kind"] for parameter in operator.parameters}
        precision = arguments.get("precision") or "highest"
        self._functions = {"torch": spec.reference, **spec.peers}
        self._scope = partial(at_precision, precision)
        self._inputs = {name: value for name, value in arguments.items() if kinds[name] != "output"}
        self._dtypes = {n: torch_dtype(v) for n, v in self._inputs.items() if kinds[n] == "dtype" and v}
        self._inputs |= self._dtypes

        wide = {name: _widened(value) for name, value in self._inputs.items() if name not in self._dtypes}
        with _set((torch.backends.cudnn, "benchmark", False)):
            exact = call_with(spec.reference, wide)
        try:
            with self._scope(), _StageCounter() as counter:
                usual = call_with(self._functions["torch"], self._inputs)
        except (RuntimeError, TypeError):  # the race says why, where this peer's time would be
            usual = None
        #: Whether PyTorch needs several operations, which `torch.compile` might fuse. It can't compile
        #: sparse tensors.
        self.fused = counter.stages > 1 and "prepared" not in kinds.values()
        self.expected = Expected(exact, usual=usual, precision=precision)

    def eager(self) -> list[Contender]:
        return [self._contender(name, function, function) for name, function in self._functions.items()]

    def compiled(self) -> Contender:
        function = self._functions["torch"]
        compiled = torch.compile(function, dynamic=False, fullgraph=True)
        return self._contender("torch.compile", compiled, function, self._compiling)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        # Each case is another specialisation of one function, and past the limit PyTorch stops compiling.
        limits = {"recompile_limit": 2**20, "accumulated_recompile_limit": 2**20}
        with self._scope(), compat.dynamo_config.patch(limits):
            yield

    def _contender(
        self, name: str, function: Callable[..., Any], original: Callable[..., Any], scope: Any = None
    ) -> Contender:
        names = [key for key in arguments_for(original, self._inputs) if key not in self._dtypes]
        dtypes = self._dtypes
        return Contender(
            name,
            "peer",
            lambda given: function(**{key: given[key] for key in names}, **dtypes),
            scope or self._scope,
        )


def _widened(value: Any) -> Any:
    if isinstance(value, Matrix):
        return value.with_values(_widened(value.values))
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        return value.to(torch.complex128 if value.is_complex() else torch.float64)
    return value
