"""The process in which the command line runs kernels: a Request comes in, and events go out, as pickles."""

import contextlib
import ctypes
import gc
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace

from opsmith._harness.check.request import DeviceLost, Placed, Request
from opsmith._runtime.machine import default_device
from opsmith._runtime.native import core

_FOR_THE_USER = (DeviceLost, core.Unsupported, ValueError, TypeError, OSError, ImportError, RuntimeError)


def main() -> None:
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What kernels print must not get among the events.
    request = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    def send(message: object) -> None:
        pickle.dump(message, channel)
        channel.flush()

    try:
        with _starting_the_gpu(request), _without_collections():
            from opsmith._harness.check.runner import run
        if not request.device:
            request = replace(request, device=default_device())
            send(Placed(request.device))
        run(request, send)
        send(None)
    except _FOR_THE_USER as error:
        base = next(base for base in _FOR_THE_USER if isinstance(error, base))
        kind = ValueError if base is core.Unsupported else base
        send(ImportError(str(error), name=error.name) if isinstance(error, ImportError) else kind(str(error)))
    sys.stdout.flush()
    if not request.sanitizer:
        os._exit(0)  # PyTorch takes most of a second to shut down


@contextlib.contextmanager
def _starting_the_gpu(request: Request) -> Iterator[None]:
    """Makes the GPU's context while PyTorch is imported. Whatever fails here is met and reported later.

    It calls the driver, since the runtime takes a lock that PyTorch's libraries need as they load.
    """

    def start(driver: ctypes.CDLL) -> None:
        if driver.cuInit(0) == 0:
            index = int(request.device.partition(":")[2] or 0)
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), index)

    thread = None
    if request.device != "cpu" and not request.sanitizer:
        with contextlib.suppress(OSError):
            thread = threading.Thread(target=start, args=(ctypes.CDLL("libcuda.so.1"),), daemon=True)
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
    main()
