"""Reads a KernelBench answer and its problem."""

from pathlib import Path
from typing import Any

import torch

from opsmith._harness.foreign.exports import expect_device
from opsmith._harness.foreign.found import Foreign
from opsmith._harness.foreign.functions import module_of, running
from opsmith._runtime.files import decode, read_bytes


def find(answer: str, problem: object, device: str) -> Foreign:
    """An answer has `ModelNew`. `Model` and its inputs are in that file, or in the one given as `like`."""
    if problem is not None and not str(problem).endswith(".py"):
        raise ValueError(f"the target is {answer!r}, but with --like it must be FILE.py:FUNCTION")
    own = vars(module_of(Path(answer)))
    defined = own if problem is None else vars(module_of(Path(str(problem))))
    wanted = {"ModelNew": own, "Model": defined, "get_inputs": defined, "get_init_inputs": defined}
    if missing := [name for name, place in wanted.items() if name not in place]:
        raise ValueError(
            f"name a function as {answer}:FUNCTION. For a KernelBench answer, it lacks {', '.join(missing)}"
        )

    def seeded(name: str, *arguments: Any) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                return wanted[name][name](*arguments)
            except Exception as error:
                raise ValueError(f"{name} raised {type(error).__name__}: {error}") from error

    with running(Path(answer)):  # Some answers build their extension in the constructor.
        ours, theirs = (
            seeded(name, *seeded("get_init_inputs")).to(device).eval() for name in ("ModelNew", "Model")
        )
    expect_device(Path(answer), decode(read_bytes(Path(answer))), device)
    inputs = tuple(x.to(device) if isinstance(x, torch.Tensor) else x for x in seeded("get_inputs"))
    return Foreign("ModelNew", ours, theirs, [inputs])
