"""Keeping a run's record on disk while it is measured."""

import contextlib
import time
from pathlib import Path

from opsmith._harness.bench import records
from opsmith._harness.bench.results import Record
from opsmith._runtime.outputs import Output

#: A long record is saved less often, so that saving takes at most about this share of the run.
_SHARE_OF_TIME = 0.05


class Recorder:
    """A run that is cut short keeps what it measured, but only a finished one replaces an earlier record."""

    def __init__(self, path: Path) -> None:
        self.output = _output(path)
        self._unfinished: Output | None = self.output
        self._next_save = 0.0
        if self.output.has_content:
            self._unfinished = None
            with contextlib.suppress(OSError, ValueError):  # The run can do without it.
                self._unfinished = _output(path.with_name(f"{path.stem}.partial.json"))

    def update(self, record: Record) -> None:
        if (start := time.monotonic()) >= self._next_save and not self.output.is_stream:
            self.save_unfinished(record)
            self._next_save = start + (time.monotonic() - start) / _SHARE_OF_TIME

    def save_unfinished(self, record: Record) -> Path | None:
        if not self._unfinished or not _has_times(record):
            return None
        self._unfinished.write_text(records.to_json(record))
        return self._unfinished.path

    def finish(self, record: Record) -> bool:
        """Returns False if nothing was timed, and so an earlier record stays."""
        if self.output.has_content and not _has_times(record):
            return False
        self.output.write_text(records.to_json(record))
        if self._unfinished and self._unfinished is not self.output and self._next_save:
            self._unfinished.path.unlink(missing_ok=True)
        return True


def _output(path: Path) -> Output:
    return Output(path, "a benchmark record", records.read)


def _has_times(record: Record) -> bool:
    return any(timing.seconds is not None for race in record.races for timing in race.timings)
