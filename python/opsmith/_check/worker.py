"""The process in which the command line runs kernels: a Request comes in, and events go out, as pickles."""

import os
import pickle
import sys
import threading

from opsmith._check.request import DeviceLost
from opsmith._native import core

_FOR_THE_USER = (DeviceLost, core.Unsupported, ValueError, TypeError, OSError, ImportError, RuntimeError)


def main() -> None:
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what kernels print must not get among the events
    request = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    def send(message: object) -> None:
        pickle.dump(message, channel)
        channel.flush()

    try:
        from opsmith._check.runner import run

        run(request, send)
        send(None)
    except _FOR_THE_USER as error:
        base = next(base for base in _FOR_THE_USER if isinstance(error, base))
        send((ValueError if base is core.Unsupported else base)(str(error)))
    sys.stdout.flush()
    if not request.sanitizer:
        os._exit(0)  # PyTorch takes most of a second to shut down


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
