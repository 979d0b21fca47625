"""A session is a whole run: it goes from a target to its workloads, and through them to a record."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.utils.dlpack

from opsmith._harness import targets, workload_file
from opsmith._harness.bench import records, roofline, runner
from opsmith._harness.bench.implementations import Functions, Implementations
from opsmith._harness.bench.operands import tensors_in
from opsmith._harness.bench.results import Race, Record
from opsmith._harness.reference import torch_precision
from opsmith._harness.workload import Workload
from opsmith._runtime.machine import device_of
from opsmith._runtime.modes import deterministic, tuning
from opsmith._runtime.native import core
from opsmith._runtime.operators import operator_of
from opsmith.sparse._matrix import Matrix

Given = Sequence[Any] | Mapping[str, Any]
#: It makes a case's tensors when the case's turn comes. The flag says whether plans must be deterministic.
Pending = tuple[Callable[[], runner.Benchmark], bool]


@dataclass(frozen=True)
class Request:
    """`opsmith.bench` documents these parameters."""

    target: object
    arguments: Given | None = None
    against: Functions | str | os.PathLike[str] | None = None
    kernel: Sequence[str] = ()
    workloads: str | os.PathLike[str] | None = None
    groups: Sequence[str] = ()
    shapes: Sequence[str] = ()
    dtypes: Sequence[object] = ()
    device: object = None
    cache: str = "cold"
    tune: bool = True
    compile: bool | None = None
    rounds: int = 15
    seed: int = 0
    flops: float | None = None
    bytes: float | None = None


class Session:
    """Bad requests are refused on construction. `record` holds whatever has finished."""

    def __init__(self, request: Request) -> None:
        if request.cache not in ("cold", "warm"):
            raise ValueError(f"cache is {request.cache!r}, but must be 'cold' or 'warm'")
        if not isinstance(request.rounds, int) or request.rounds < 3:
            raise ValueError(f"rounds is {request.rounds!r}, but must be an integer of at least 3")
        if str(request.target).endswith(".toml") and not request.workloads:
            request = replace(request, target=None, workloads=str(request.target))
        self._request = request
        self._device = _device_for(request)
        on_gpu = self._device.type == "cuda"
        self._cold = on_gpu and request.cache == "cold"
        compile = on_gpu if request.compile is None else request.compile
        self._skipped: list[str] = []
        positional = request.arguments is not None and not isinstance(request.arguments, Mapping)
        chosen = Implementations(request.tune, compile, kernels=request.kernel, positional=positional)
        self.pending = (
            self._callable(chosen) if _is_plain_callable(request.target) else self._operators(chosen)
        )
        settings: dict[str, str | int | bool] = {
            "cache": "cold" if self._cold else "warm",
            "rounds": request.rounds,
            "seed": request.seed,
            "tune": request.tune,
            "compile": compile,
        }
        machine = records.describe_machine(self._device.index if on_gpu else None)
        self.record = Record(
            machine, settings, roofline.bytes_per_second(self._device), skipped=self._skipped
        )

    def run(self, finished: Callable[[Race], object] = lambda _: None) -> Record:
        for pending in self.pending:
            self.record.races.append(self._race(pending))
            if self._device.type == "cuda":
                torch.cuda.empty_cache()  # nothing can be freed once a capture has begun
            finished(self.record.races[-1])
        return self.record

    def _race(self, pending: Pending) -> Race:
        (make, needs_determinism), request = pending, self._request
        determinism = deterministic() if needs_determinism else nullcontext()
        with torch.no_grad(), torch_precision("highest", fastest=True), tuning(False), determinism:
            benchmark = make()
            self._skip(*benchmark.omissions)
            return runner.run(
                benchmark, self._device, cold=self._cold, rounds=request.rounds, seed=request.seed
            )

    def _skip(self, *notes: str) -> None:
        self._skipped += [note for note in notes if note not in self._skipped]

    def _callable(self, chosen: Implementations) -> list[Pending]:
        request, function = self._request, self._request.target
        assert callable(function)
        if request.kernel or request.workloads or request.groups or request.shapes or request.dtypes:
            raise ValueError("kernel, workloads, groups, shapes and dtypes need an operator as the target")
        if not isinstance(baselines := request.against or {}, Mapping):
            raise TypeError(f"against is {baselines!r}, but for a callable it must map names to callables")
        given = () if request.arguments is None else request.arguments
        arguments = _named(given, [str(index) for index in range(len(given))])
        work = roofline.Work(request.flops, request.bytes)
        return [
            (partial(replace(chosen, baselines=baselines).for_callable, function, arguments, work), False)
        ]

    def _operators(self, chosen: Implementations) -> list[Pending]:
        request = self._request
        if request.flops or request.bytes:
            raise ValueError("flops and bytes are for a plain callable: an operator states its own")
        chosen = replace(chosen, source=targets.source_of(request.target))
        if isinstance(request.against, Mapping):
            chosen = replace(chosen, baselines=request.against)
        elif request.against is not None:
            if not chosen.source:
                raise ValueError(f"against is the source {request.against}, so the target must be one too")
            chosen = replace(chosen, old_source=os.fspath(request.against))
        if not (workloads := self._workloads()):
            raise ValueError("; skipped ".join(["no case is left to time", *self._skipped]))
        kernels = [kernel for each in workloads for kernel in operator_of(each.operator).kernels()]
        for selector in request.kernel:
            targets.selected(kernels, selector)
        return [
            (partial(chosen.for_operator, each, str(self._device), request.seed), each.deterministic)
            for each in workloads
        ]

    def _workloads(self) -> list[Workload]:
        request = self._request
        if (given := request.arguments) is not None:
            if request.shapes or request.dtypes or request.workloads or request.groups:
                raise ValueError("give either arguments, or shapes, dtypes and a workload file")
            return [_workload_of(operator, given) for operator in targets.resolve(request.target)]
        found = targets.workloads_of(
            request.target,
            str(self._device),
            request.shapes,
            request.dtypes,
            request.workloads,
            request.groups,
        )
        loaded = {operator.name for operator in core.operators()}
        unknown = [each for each in found if each.from_file and each.operator not in loaded]
        for group in dict.fromkeys(each.group for each in unknown):
            names = [str(each.operator) for each in unknown if each.group == group]
            missing = " or ".join(dict.fromkeys(names))
            self._skip(f"{len(names)} of {group}'s cases, as there is no operator {missing}")
        workloads = []
        for each in (each for each in found if each not in unknown):
            if files := workload_file.missing_files(each):
                self._skip(f"the cases on {files[0]}, which was not found")
            else:
                workloads.append(each)
        return workloads


def _workload_of(operator: core.Operator, given: Given) -> Workload:
    arguments = _named(given, [p["name"] for p in operator.parameters if p["kind"] != "output"])
    return Workload.of_arguments(operator, arguments, operator.describe(**arguments)["problem"])


def _is_plain_callable(target: object) -> bool:
    if not callable(target) or isinstance(target, core.Operator) or hasattr(target, "_operator"):
        return False
    return not str(getattr(target, "__module__", "")).startswith("opsmith.")


def _named(given: Given, names: Sequence[str]) -> dict[str, Any]:
    if not isinstance(given, Mapping | tuple | list):
        raise TypeError(f"arguments has type {type(given).__name__}, but must be a tuple, a list or a dict")
    if not isinstance(given, Mapping) and len(given) > len(names):
        raise TypeError(f"there are {len(given)} arguments, but the operator takes {', '.join(names)}")
    pairs = given.items() if isinstance(given, Mapping) else zip(names, given, strict=False)
    return {name: _in_torch(value) for name, value in pairs}


def _in_torch(value: Any) -> Any:
    """A matrix that was loaded from a file has NumPy's values, and the peers need PyTorch's."""
    if isinstance(value, Matrix) and not isinstance(value.values, torch.Tensor):
        return value.with_values(torch.utils.dlpack.from_dlpack(value.values))
    return value


def _device_for(request: Request) -> torch.device:
    places = {str(tensor.device) for tensor in tensors_in(request.arguments)}
    held = max(places, default=None)  # a GPU before the CPU, where a scalar may lie
    device = torch.device(device_of(request.device or held))
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.device(held or "cpu").index or torch.cuda.current_device())
    if held and held != str(device):
        raise ValueError(f"device is {request.device}, but the arguments are on {held}")
    return device
