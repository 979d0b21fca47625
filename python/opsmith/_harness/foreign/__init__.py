"""Finds a function that isn't Opsmith's, with its reference and its examples, in a user's files.

| Module | What it holds |
|---|---|
| `formats`, `listing` | Which format a path has, and which targets a folder holds |
| `functions`, `kernelbench` | FILE.py:FUNCTION, and a KernelBench answer |
| `extension`, `building`, `toolkit` | A PyTorch extension's cached build, and the toolkit for it |
| `exports`, `parameters`, `adapting` | An extension's functions, called as their reference is |
| `dataset`, `definition`, `workloads` | The files of FlashInfer-Bench and SOL-ExecBench |
| `solution`, `unpacking` | A solution to such a definition, and its sources |

PyTorch is imported only when a target is loaded.
"""

import os
from pathlib import Path

from opsmith._harness.foreign import extension
from opsmith._harness.foreign.formats import is_extension, is_solution
from opsmith._harness.foreign.found import Foreign
from opsmith._harness.foreign.listing import functions_in, is_answer, targets_in
from opsmith._jit.options import BuildOptions

__all__ = ["Foreign", "extension", "find", "is_extension", "is_solution", "targets_in"]


def find(target: object, like: object, examples: object, device: str, build: BuildOptions) -> Foreign:
    """A target in a file takes what isn't given from that file, or from those beside it."""
    from opsmith._harness.foreign import exports, functions, kernelbench, solution

    target, like, examples = (
        os.path.expanduser(each) if isinstance(each, str | os.PathLike) else each  # noqa: PTH111
        for each in (target, like, examples)
    )
    if isinstance(target, str) and ".py:" not in target and not target.endswith(".py"):
        if target.endswith(".json") or is_solution(target):
            return solution.find(target, like, examples, device, build)
        return exports.find(target, like, examples, device, build)
    build.expect_none(target)
    if isinstance(target, str) and target.endswith(".py"):
        file = Path(target)
        if is_answer(file) or not (names := functions_in(file)):
            return kernelbench.find(target, like, device)
        if len(names) > 1:
            raise ValueError(
                f"{target} has the functions {', '.join(names)}: name one, as in {target}:{names[0]}"
            )
        target += f":{names[0]}"
    return functions.find(target, like, examples)
