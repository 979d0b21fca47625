"""Prepares calls of someone else's function, for the tools that run it but compare it with nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from opsmith._harness import foreign, targets
from opsmith._harness.examples import fits, flattened
from opsmith._harness.foreign.functions import module_of
from opsmith._harness.subjects import FunctionSubject, convention_like
from opsmith._jit.options import BuildOptions
from opsmith._runtime.native import core
from opsmith._spec.discovery import Spec, spec_of


def find(target: object, like: object, examples: object, device: str, build: BuildOptions) -> foreign.Foreign:
    """The reference only names the arguments here, so a function that has none stands for its own."""
    if like is None and isinstance(target, str) and ".py:" in target:
        defined = vars(module_of(Path(target.rpartition(":")[0]).expanduser()))
        like = None if defined.keys() & {"reference", "spec"} else target
    elif like is None and callable(target):
        like = target
    return foreign.find(target, like, examples, device, build)


def first_calls(
    found: foreign.Foreign, shapes: Sequence[str], dtypes: Sequence[object], device: str, seed: int = 0
) -> list[Callable[[], object]]:
    """Returns a call for each shape, or else for the first example, at each dtype. Its tensors are copies."""
    function, like = found.function, found.like
    if not isinstance(like, Spec | core.Operator):
        function, like = _first_example(found, like, shapes)
    elif found.examples is not None:
        raise ValueError("examples go with a plain reference. With an operator or a spec, give shapes")
    operator, spec = (like, spec_of(like)) if isinstance(like, core.Operator) else (None, like)
    # The cases are a GPU's, even where tensors on the CPU stand in for its own.
    if not (workloads := targets.from_spec(operator, spec, "cuda", shapes, dtypes)):
        raise ValueError(f"{found.name} has no case for a GPU: give a --shape")
    subject = FunctionSubject(found.name, function, partial(convention_like, spec.reference, function))
    given = (each.arguments(device, seed) for each in workloads if shapes or each.case is workloads[0].case)
    return [partial(subject.bind(arguments), arguments) for arguments in given]


def _first_example(
    found: foreign.Foreign, reference: Callable[..., object], shapes: Sequence[str]
) -> tuple[Callable[..., object], Spec]:
    """Unlike `examples.infer`, this doesn't run the reference, which can take minutes without a GPU."""
    examples = found.examples or shapes or ([()] if fits(found.function, (), {}) else None)
    if not isinstance(examples, list | tuple):
        raise ValueError(f"{found.name} needs arguments: give a list of examples, or a shape")
    ours, theirs, case, dtype, _ = flattened(found.function, reference, examples[0], "examples[0]")
    return ours, Spec(theirs, [case], [dtype])
