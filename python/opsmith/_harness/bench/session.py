"""A whole run: from a target to its cases, and through them to a record."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.utils.dlpack

from opsmith._harness import targets
from opsmith._harness import workloads as _workloads
from opsmith._harness.bench import records, roofline, runner
from opsmith._harness.bench.implementations import Call, Lineup, Rivals, callable_contest
from opsmith._harness.bench.operands import tensors_in
from opsmith._harness.bench.peers import at_precision
from opsmith._harness.bench.results import Race, Record
from opsmith._harness.bench.versions import Versions
from opsmith._harness.cases import chosen_cases
from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.machine import device_of
from opsmith._runtime.modes import deterministic, tuning
from opsmith._runtime.native import core
from opsmith._runtime.operators import has_kernel
from opsmith._spec.discovery import spec_if_any
from opsmith._spec.operand import torch_dtype
from opsmith.sparse._matrix import Matrix

Given = Sequence[Any] | Mapping[str, Any]
Pending = Callable[[], tuple[runner.Contest, list[str]]]


@dataclass(frozen=True)
class Request:
    """The parameters of `opsmith.bench`, which documents them."""

    target: object
    arguments: Given | None = None
    against: Rivals | str | os.PathLike[str] | None = None
    kernels: Sequence[str] = ()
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
        self._compile = on_gpu if request.compile is None else request.compile
        self._skipped: list[str] = []
        self.pending = self._callable() if _is_plain_callable(request.target) else self._operators()
        settings: dict[str, str | int | bool] = {
            "cache": "cold" if self._cold else "warm",
            "rounds": request.rounds,
            "seed": request.seed,
            "tune": request.tune,
            "compile": self._compile,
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

    def _race(self, pending: tuple[Pending, bool]) -> Race:
        make, needs_determinism = pending
        request = self._request
        determinism = deterministic() if needs_determinism else nullcontext()
        with torch.no_grad(), at_precision("highest"), tuning(False), determinism:
            contest, omissions = make()
            self._skipped += [omission for omission in omissions if omission not in self._skipped]
            return runner.run(
                contest, self._device, cold=self._cold, rounds=request.rounds, seed=request.seed
            )

    def _callable(self) -> list[tuple[Pending, bool]]:
        request, function = self._request, self._request.target
        assert callable(function)
        if request.kernels or request.workloads or request.groups or request.shapes or request.dtypes:
            raise ValueError("kernel, workloads, groups, shapes and dtypes need an operator as the target")
        if not isinstance(rivals := request.against or {}, Mapping):
            raise TypeError(f"against is {rivals!r}, but for a callable it must map names to callables")
        name = getattr(function, "__name__", type(function).__name__)
        name += " (target)" * (name in rivals)
        given = () if request.arguments is None else request.arguments
        positional = not isinstance(given, Mapping)
        arguments = _named(given, [str(index) for index in range(len(given))])
        if not rivals:
            self._skipped.append("the check of results, as there is no rival to compare with")
        work = roofline.Work(request.flops, request.bytes)
        return [(lambda: (callable_contest(name, function, rivals, arguments, positional, work), []), False)]

    def _operators(self) -> list[tuple[Pending, bool]]:
        request = self._request
        if request.flops or request.bytes:
            raise ValueError("flops and bytes are for a plain callable: an operator states its own")
        operators = None if request.target is None else targets.resolve(request.target)
        source = targets.source_of(request.target)
        lineup = Lineup(request.kernels, request.tune, self._compile)
        if isinstance(request.against, Mapping):
            lineup = replace(lineup, rivals=request.against)
        elif request.against is not None:
            if not source:
                raise ValueError(f"against is the source {request.against}, so the target must be one too")
            lineup = replace(lineup, versions=Versions(Path(request.against), Path(source)))
        if request.workloads:
            calls = self._from_file(request.workloads, operators, source)
        elif operators is None or request.groups:
            raise ValueError("groups, or a run without a target, need a workload file")
        else:
            calls = [call for operator in operators for call in self._of_operator(operator, source)]
        if not calls:
            raise ValueError("; skipped ".join(["no case is left to time", *self._skipped]))
        _expect_kernels(request.kernels, [call.operator for call in calls])
        return [
            (partial(self._for(call, lineup, source).contest, call), call.deterministic) for call in calls
        ]

    def _of_operator(self, operator: core.Operator, source: str) -> list[Call]:
        request, device = self._request, str(self._device)
        make = partial(Call, operator.name, operator=operator, spec=spec_if_any(operator, source))
        if (given := request.arguments) is not None:
            if request.shapes or request.dtypes:
                raise ValueError("give either arguments, or shapes and dtypes")
            arguments = _named(given, [p["name"] for p in operator.parameters if p["kind"] != "output"])
            name = operator.candidates(**arguments)["problem"]
            return [make(name=name, arguments=arguments.copy, positional=not isinstance(given, Mapping))]
        dtypes = [dtype_name(dtype) for dtype in request.dtypes]
        return [
            make(
                name=f"{case} {dtype_name(case.dtypes[0])}",
                arguments=partial(case.arguments, case.dtypes[0], device, request.seed),
            )
            for case in chosen_cases(operator, request.shapes, dtypes, device, source)
        ]

    def _from_file(
        self, path: str | os.PathLike[str], only: Sequence[core.Operator] | None, source: str
    ) -> list[Call]:
        request = self._request
        if request.shapes or request.arguments is not None:
            raise ValueError("the cases come from the workload file, so shapes and arguments can't be given")
        registered = {operator.name: operator for operator in core.operators()}
        dtypes = {dtype_name(torch_dtype(dtype)) for dtype in request.dtypes}
        calls = []
        for group, entries in _workloads.select(_workloads.read(path), request.groups).items():
            missing = [entry.operator for entry in entries if entry.operator not in registered]
            if missing and only is None:
                names = " or ".join(dict.fromkeys(missing))
                self._skipped.append(f"{len(missing)} of {group}'s cases, as there is no operator {names}")
            for entry in entries:
                operator = registered.get(entry.operator)
                wanted = only is None or any(each.name == entry.operator for each in only)
                if not (operator and wanted and (not dtypes or entry.dtype in dtypes)):
                    continue
                if files := entry.missing_files:
                    if (note := f"the cases on {files[0]}, which was not found") not in self._skipped:
                        self._skipped.append(note)
                    continue
                arguments = partial(entry.arguments, str(self._device), request.seed)
                spec = spec_if_any(operator, source)
                calls.append(Call(group, str(entry), operator, arguments, spec, entry.deterministic))
        return calls

    def _for(self, call: Call, lineup: Lineup, source: str) -> Lineup:
        """Kernels that the target adds to another's operator enter alone: dispatch might not pick them."""
        if lineup.kernels or lineup.versions or not source or call.operator.source == source:
            return lineup
        added = (kernel for kernel in call.operator.kernels() if kernel.source == source)
        return replace(
            lineup, kernels=[kernel.name for kernel in added if kernel.device == self._device.type]
        )


def _expect_kernels(selectors: Iterable[str], operators: Sequence[core.Operator]) -> None:
    names = sorted({kernel.name for operator in operators for kernel in operator.kernels()})
    for selector in selectors:
        if not any(has_kernel(operator, selector) for operator in operators):
            raise ValueError(f"kernel is {selector!r}, which is not one of {', '.join(names)}, nor a family")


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
