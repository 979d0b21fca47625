"""Runs a command again whenever its sources are saved."""

import contextlib
import itertools
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

import typer

from opsmith._cli.options import console
from opsmith._harness.tables import show, text
from opsmith._harness.workers import Workers
from opsmith._jit.recipe import SOURCE_SUFFIXES

_SUFFIXES = (*SOURCE_SUFFIXES, ".py", ".h", ".hpp", ".cuh", ".inl", ".inc", ".ptx", ".toml")
_GENERATED = ("__pycache__", "build", "site-packages", "node_modules")
_MOST_ENTRIES = 5000  # The nearest come first, so a kernel in a home folder is watched cheaply too.
_PERIOD = 0.1

Snapshot = dict[str, tuple[int, int]]
#: Prints a line, with the time since the save.
Say = Callable[[str], None]


def watch_sources(
    named: Sequence[object], workers: Workers, spares: int, attempt: Callable[[Say], None]
) -> NoReturn:
    """Watches the files among the `named` things, and the sources in and below their folders.

    A save ends the attempt that is running. The next one's processes are started while the user edits.
    """
    paths = [path for each in named if each and (path := _path_in(str(each)))]
    if not paths:
        raise ValueError(f"--watch needs a file or a folder to watch, but the target is {named[0]}")

    def run(start: float) -> None:
        try:
            attempt(lambda line: show(console, [text(f"[{time.monotonic() - start:.1f} s] {line}", "bold")]))
        except CancelledError:
            return
        except Exception as error:
            print(f"opsmith: {error}", file=sys.stderr)
        workers.prepare(spares)
        show(console, [text("\nWaiting for a save. Ctrl-C ends it.", "dim")])

    known = _snapshot(paths)
    with contextlib.closing(workers), ThreadPoolExecutor(1) as pool:
        try:
            while True:
                workers.prepare(0)
                running = pool.submit(run, time.monotonic())
                known, changed = _next_save(paths, known)
                workers.cancel()
                running.result()
                show(console, [f"\n{Path(changed).name} changed"])
        except KeyboardInterrupt:
            workers.cancel()
            raise typer.Exit(128 + signal.SIGINT) from None


def _path_in(name: str) -> Path | None:
    """The name may end with a colon and a function."""
    forms = (Path(each).expanduser() for each in (name, name.rpartition(":")[0]) if each)
    return next((path.absolute() for path in forms if os.path.exists(path)), None)  # noqa: PTH110


def _next_save(paths: Sequence[Path], known: Snapshot) -> tuple[Snapshot, str]:
    """An editor may save in several steps, so the files must also hold still for a moment."""
    last = known
    while (now := _snapshot(paths)) == known or now != last:
        time.sleep(_PERIOD if now == known else _PERIOD / 4)
        last = now
    return now, min(name for name, _ in now.items() ^ known.items())


def _snapshot(paths: Sequence[Path]) -> Snapshot:
    folders = dict.fromkeys(str(path if path.is_dir() else path.parent) for path in paths)
    entries = itertools.islice(_breadth_first(list(folders)), _MOST_ENTRIES)
    found = {}
    for name in [*(str(path) for path in paths if path.is_file()), *filter(_is_source, entries)]:
        with contextlib.suppress(OSError):
            status = Path(name).stat()
            found[name] = status.st_mtime_ns, status.st_size
    return found


def _is_source(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _breadth_first(folders: list[str]) -> Iterator[str]:
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name not in _GENERATED:
                    folders += [entry.path] if entry.is_dir(follow_symlinks=False) else []
                    yield entry.path
