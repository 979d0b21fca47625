"""The process that runs kernels for a command: a request comes in, and messages go out, as pickles."""

import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import sys
import threading
from collections.abc import Iterator

from opsmith._harness.workers import DeviceLost
from opsmith._runtime.native import core

_FOR_THE_USER = (DeviceLost, core.Unsupported, ValueError, TypeError, OSError, ImportError, RuntimeError)


def main(module: str, device: str | None = None) -> None:
    """`module.work` gets the request. Without a `device`, a tool is watching the process."""
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What kernels print must not get among the messages.

    def send(message: object) -> None:
        pickle.dump(message, channel)
        channel.flush()

    with _starting_the_gpu(device), _without_collections(), contextlib.suppress(ImportError):
        importlib.import_module(module)
    try:
        request = pickle.load(sys.stdin.buffer)
    except EOFError:  # The command has ended without needing this process.
        os._exit(0)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        importlib.import_module(module).work(request, send)
        send(None)
    except _FOR_THE_USER as error:
        base = next(base for base in _FOR_THE_USER if isinstance(error, base))
        kind = ValueError if base is core.Unsupported else base
        send(ImportError(str(error), name=error.name) if isinstance(error, ImportError) else kind(str(error)))
    sys.stdout.flush()
    if device is not None:
        os._exit(0)  # PyTorch takes most of a second to shut down


@contextlib.contextmanager
def _starting_the_gpu(device: str | None) -> Iterator[None]:
    """Makes the GPU's context while PyTorch is imported. Whatever fails here is met and reported later.

    It calls the driver, since the runtime takes a lock that PyTorch's libraries need as they load.
    """

    def start(driver: ctypes.CDLL, index: int) -> None:
        if driver.cuInit(0) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), index)

    thread = None
    if device not in (None, "cpu"):
        with contextlib.suppress(OSError):
            arguments = ctypes.CDLL("libcuda.so.1"), int(str(device).partition(":")[2] or 0)
            thread = threading.Thread(target=start, args=arguments, daemon=True)
            thread.start()
    yield
    if thread:
        thread.join()


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """PyTorch's modules live as long as the process, and searching them for garbage slows their import."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
