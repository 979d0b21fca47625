"""The checker. PyTorch is imported only when it runs."""

from collections.abc import Sequence

from opsmith._harness.check.request import Collector, DeviceLost, Request
from opsmith._harness.check.result import Result
from opsmith._runtime.machine import device_of
from opsmith._spec.case import Case


def check(
    target: object,
    *,
    like: object = None,
    device: object = None,
    dtypes: Sequence[object] | None = None,
    seed: int | None = None,
    kernel: str | None = None,
    cases: Sequence[Case | str] | None = None,
    all_configs: bool = False,
) -> Result:
    """Tests kernels against PyTorch in float64. The result has `.ok`, `.failures` and `.summaries`.

    `target` is an operator, its name, a loaded module or a path. With `like`, which is an operator or a
    Spec, it is any Python callable on PyTorch tensors. `cases` replaces the spec's, and takes text as
    `--shape` does. A kernel's configurations take turns over the cases, unless `all_configs` is set.
    """
    if seed is not None and (not isinstance(seed, int) or not 0 <= seed < 2**64):
        raise ValueError(f"seed is {seed!r}, but must be an integer from 0 to 2**64 - 1")
    for name, value in (("dtypes", dtypes), ("cases", cases)):
        if value is not None and (isinstance(value, str) or not isinstance(value, Sequence)):
            raise TypeError(f"{name} is {value!r}, but must be a list")
    from opsmith._harness.check.runner import run

    request = Request(target, like, device_of(device), dtypes, seed or 0, kernel, cases, all_configs)
    collector = Collector(request)
    try:
        run(request, collector.record)
    except DeviceLost as fault:
        advice = "This process can't use the GPU again, so the check stopped. The command line would go on."
        collector.blame_running_kernel("crash", f"{fault}\n{advice}")
    return collector.result()
