"""Types a page's examples as its reader would, away from the tests' own operators and modes."""

import contextlib
import gc
import io
import multiprocessing
import os
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

# Each process is forked from one that has done the slow imports, and has never touched a GPU.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["torch", "scipy.sparse", "opsmith._cli", "opsmith._harness.bench.session"])
_variables = {"__name__": "example"}


class Reader(contextlib.ExitStack):
    """Has one Python session, and a new process for each command."""

    def __init__(self, folder, environment):
        super().__init__()
        self._place = folder, environment
        self.restart_python()

    def restart_python(self) -> None:
        self._python = self.enter_context(self._new_process())

    def python(self, code, file, line=1):
        """What it printed. A traceback has the page's line numbers."""
        return self._python.submit(_run_python, "\n" * (line - 1) + code, str(file)).result()

    def command(self, text):
        """The exit status, and what it printed."""
        with self._new_process() as process:
            return process.submit(_run_command, text).result()

    def _new_process(self):
        return ProcessPoolExecutor(1, _PROCESSES, _move_in, self._place)


def _move_in(folder, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path.append(str(folder))
    gc.freeze()  # or each collection would copy the pages of PyTorch's modules


def _run_python(code, file):
    _variables["__file__"] = str(Path("example.py").absolute())
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(code, file, "exec"), _variables)
    return printed.getvalue()


def _run_command(text):
    from opsmith._cli import main

    sys.argv = shlex.split(text)
    while "=" in sys.argv[0]:
        os.environ.update([sys.argv.pop(0).split("=", 1)])
    status = 0
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        try:
            main()
        except SystemExit as end:
            status = end.code
    return status, printed.getvalue()
