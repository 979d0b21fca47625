"""Offloading a TVM Relax module's products and convolutions to Opsmith. It needs `opsmith[tvm]`.

Importing this module registers the function that an offloaded module calls, so a process that loads one that
was built elsewhere must import it too.
"""

try:
    import tvm
except ImportError as error:
    raise ImportError("opsmith.tvm needs TVM: pip install 'opsmith[tvm]'") from error

from opsmith._tvm.rewrite import rewrite

__all__ = ["offload"]


def offload(mod: tvm.IRModule) -> tuple[tvm.IRModule, int]:
    """A module in which Opsmith runs each `matmul` and `nn.conv2d` that it can, and how many those are.

    Each takes along the transposition of its weight, and the bias and activation that follow it. Call it
    before operators are legalised. `mod` isn't changed.
    """
    if not isinstance(mod, tvm.IRModule):
        raise TypeError(f"offload: mod has type {type(mod).__name__}, but must be a tvm.IRModule")
    return rewrite(mod)
