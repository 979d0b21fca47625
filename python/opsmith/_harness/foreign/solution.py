"""Pairs a FlashInfer-Bench or SOL-ExecBench solution with its definition's reference and workloads."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opsmith._harness.foreign import dataset
from opsmith._harness.foreign.definition import Axes, Definition
from opsmith._harness.foreign.found import Foreign
from opsmith._harness.foreign.functions import module_of
from opsmith._harness.foreign.unpacking import entry_point, unpacked
from opsmith._harness.foreign.workloads import axes_of, example_of
from opsmith._jit.options import BuildOptions
from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.native import core

Function = Callable[..., Any]


def find(target: str, like: object, examples: object, device: str, build: BuildOptions) -> Foreign:
    solution = dataset.solution_at(Path(target))
    spec = solution.part("spec")
    fills = spec.get("destination_passing_style", bool, default=True)
    definition = Definition(dataset.definition_of(solution, like))
    module = _reference_module(definition)
    # The order of `inputs` is the call's, but a tool that sorts a file's keys loses it.
    if (names := inspect.signature(module["run"]).parameters).keys() == definition.inputs.keys():
        definition.inputs = {name: definition.inputs[name] for name in names}
    contract = _Contract(definition)
    if examples is None or isinstance(examples, str):
        workloads = dataset.workloads_of(solution, definition.fields, examples)
        examples = [example_of(each, definition, module, device) for each in workloads]
        for workload, example in zip(workloads, examples, strict=True):
            contract.allow(example, axes_of(workload, definition))
    function, library = entry_point(solution, device, build)
    _expect_fit(function, definition, fills, spec)
    # SOL-ExecBench, whose files list `languages`, hands a solution its outputs as zeros.
    ours = contract.solution(function, fills=fills, zeroed="languages" in spec.values)
    name = solution.get("name", str, default=solution.file.stem)
    return Foreign(name, ours, contract.reference(module["run"]), examples, library=library)


def _reference_module(definition: Definition) -> dict[str, Any]:
    """Triton reads its kernels' source, so the text must be in a file."""
    file = unpacked({"reference.py": definition.reference}) / "reference.py"
    try:
        module = vars(module_of(file))
    except ValueError as error:
        raise ValueError(str(error).replace(str(file), f"{definition.fields.file}: reference")) from None
    if not callable(module.get("run")):
        raise definition.fields.error("reference", "doesn't define the function `run`")
    return module


def _expect_fit(function: Function, definition: Definition, fills: bool, spec: dataset.Fields) -> None:
    names = [*definition.inputs, *(definition.outputs if fills else ())]
    try:
        if inspect.isfunction(function):
            inspect.signature(function).bind(*names)
    except TypeError as error:
        style = f"destination_passing_style is {str(fills).lower()}"
        raise spec.error("entry_point", f"must take {', '.join(names)}, as {style}: {error}") from None


class _Contract:
    """A solution may rely on what its definition fixes, so it is not judged on any other call."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._sizes: dict[object, Axes] = {}
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self._signature = inspect.Signature([inspect.Parameter(name, kind) for name in definition.inputs])

    def allow(self, example: Sequence[Any], sizes: Axes) -> None:
        """A workload stands even if it breaks a constraint, or has an axis that only the outputs show."""
        self._sizes[_shapes(example)] = sizes

    def reference(self, run: Function) -> Function:
        def reference(*args: Any, **kwargs: Any) -> Any:
            args = self._signature.bind(*args, **kwargs).args if kwargs else args
            if not torch.compiler.is_compiling():
                self._sizes_in(args)
            return self._in_order(run(*args))

        vars(reference)["__signature__"] = self._signature
        return reference

    def solution(self, function: Function, *, fills: bool, zeroed: bool) -> Function:
        inputs, outputs = self._definition.inputs, self._definition.outputs

        def solution(*args: Any, **kwargs: Any) -> Any:
            args = self._signature.bind(*args, **kwargs).args if kwargs else args
            device = None
            for declared, x in zip(inputs.values(), args, strict=True):
                if isinstance(x, Tensor):
                    if x.dtype != declared.dtype:
                        raise core.Unsupported(f"the definition has {dtype_name(declared.dtype)}")
                    if not x.is_contiguous() or x.data_ptr() % 16:
                        raise core.Unsupported("a definition's tensors are contiguous and aligned")
                    device = x.device
            if not fills:
                return self._in_order(function(*args))
            sizes = self._sizes_in(args)
            made = [torch.empty(x.shape(sizes), dtype=x.dtype, device=device) for x in outputs.values()]
            function(*args, *([x.zero_() for x in made] if zeroed else made))
            return made

        vars(solution)["__signature__"] = self._signature
        return solution

    def _sizes_in(self, args: Sequence[Any]) -> Axes:
        if (key := _shapes(args)) not in self._sizes:
            sizes = self._definition.sizes_in(args)
            if unmet := self._definition.unmet(sizes):
                raise ValueError(f"the definition requires {min(unmet)}")
            self._sizes[key] = sizes
        return self._sizes[key]

    def _in_order(self, results: Any) -> Any:
        return (
            [results[name] for name in self._definition.outputs] if isinstance(results, Mapping) else results
        )


def _shapes(arguments: Sequence[Any]) -> tuple[object, ...]:
    """A number counts too, since it may be a size."""
    return tuple(getattr(each, "shape", each) for each in arguments)
