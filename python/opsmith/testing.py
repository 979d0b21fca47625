"""The checker, for pytest:

from opsmith.testing import assert_correct, each_kernel

@each_kernel("my_op/")
def test_my_op(target, kernel, device):
    assert_correct(target, kernel=kernel, device=device)
"""

from typing import TYPE_CHECKING, Any

from opsmith._harness.check import check
from opsmith._harness.check.result import Result
from opsmith._harness.targets import kernels_of
from opsmith._runtime.native import core

if TYPE_CHECKING:
    import pytest

__all__ = ["assert_correct", "each_kernel"]


def assert_correct(target: object, **options: Any) -> Result:
    """Runs `opsmith.check` with the same options, and raises an AssertionError that tells every failure."""
    __tracebackhide__ = True
    result = check(target, **options)
    if not result.ok:
        raise AssertionError(str(result))
    return result


def each_kernel(*targets: object) -> "pytest.MarkDecorator":
    """Parametrises a test by `target`, `kernel` and `device`. With no GPU, GPU kernels are skipped."""
    import pytest

    no_gpu = pytest.mark.skipif(not core.gpus(), reason="no GPU")
    found = [
        pytest.param(
            operator,
            kernel.name,
            kernel.device,
            id=f"{operator.name}-{kernel.name}",
            marks=[no_gpu] if kernel.device == "cuda" else [],
        )
        for target in targets
        for operator, kernel in kernels_of(target)
    ]
    if not found:
        raise ValueError(f"there are no kernels in {targets!r}")
    return pytest.mark.parametrize(("target", "kernel", "device"), found)
