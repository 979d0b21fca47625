"""Tells the user what a long build is doing."""

import shutil
import sys
import time

_POLL_SECONDS = 0.01
_QUIET_SECONDS = 3.0
_LOG_EVERY_SECONDS = 15.0


class Progress:
    """After a quiet start, this updates one line on a terminal, or logs a line now and then elsewhere."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._next_report = _QUIET_SECONDS
        self._line_is_open = False

    def wait(self, activity: str) -> None:
        """Sleeps for a moment, and reports the activity if it is time to."""
        time.sleep(_POLL_SECONDS)
        elapsed = time.monotonic() - self._start
        if elapsed < self._next_report:
            return
        line = f"opsmith: {elapsed:.0f} s, {activity}"
        if sys.stderr.isatty():
            fitting = line[: shutil.get_terminal_size().columns - 1]
            print(f"\r\x1b[K{fitting}", end="", file=sys.stderr, flush=True)
            self._line_is_open = True
            self._next_report += 1
        else:
            print(line, file=sys.stderr, flush=True)
            self._next_report += _LOG_EVERY_SECONDS

    def clear(self) -> None:
        if self._line_is_open:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._line_is_open = False
