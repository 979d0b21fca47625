"""The files that users ask for. One may replace only an earlier output of its kind, and never empties it."""

import fcntl
import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path

from opsmith._runtime import files


class Output:
    """Make it before the work starts: it refuses at once a path that couldn't be written afterwards.

    `kind` has its article, as in "a saved model". `is_earlier` says whether a file is one, and may raise
    ValueError for one that isn't.
    """

    def __init__(self, path: str | os.PathLike[str], kind: str, is_earlier: Callable[[Path], object]) -> None:
        self.path, self._kind, self._is_earlier = Path(path), kind, is_earlier
        if ".." in self.path.parts and _status_of(self.path) is None:
            self.path = self.path.resolve()  # Through a missing folder, it may still name an existing file.
        self._accepted: tuple[int, int, int] | None = None
        self._descriptor = _descriptor_of(self.path)
        status = _status_of(self.path)
        if self._descriptor is not None and not (status and _is_open_for_writing(self._descriptor)):
            raise ValueError(f"{self.path} isn't open for writing")
        #: A pipe, a terminal or an open descriptor takes what is written in order, and keeps what it had.
        self.is_stream = self._descriptor is not None or bool(
            status and (stat.S_ISFIFO(status.st_mode) or stat.S_ISCHR(status.st_mode))
        )
        if not self.is_stream:
            self._expect_replaceable()
        elif self._descriptor is None and not _is_writable(self.path):
            raise PermissionError(f"{self.path} is read-only")

    @property
    def has_content(self) -> bool:
        return not self.is_stream and self.path.exists() and self.path.stat().st_size > 0

    @property
    def is_stdout(self) -> bool:
        return self._descriptor == 1

    def write_text(self, text: str) -> None:
        self.write(text.encode(errors="backslashreplace"))

    def write(self, data: bytes) -> None:
        if self.is_stream:
            sys.stdout.flush()
            # Opening /dev/stdout again would lose the position that the shell gave it.
            place = self.path if self._descriptor is None else os.dup(self._descriptor)
            with open(place, "wb") as stream:  # noqa: PTH123
                stream.write(data)
            return
        self._expect_replaceable()  # The path may have changed during the work.
        if not data and self.has_content:
            raise ValueError(f"there is nothing to write, so {self.path} was left as it is")
        if self.path.exists() and not _survives_renaming(self.path.resolve()):
            _overwrite(self.path, data)
        else:
            files.write_bytes(self.path, data)
        self._accepted = _version_of(self.path.stat())

    def _expect_replaceable(self) -> None:
        path = self.path
        if not (status := _status_of(path)):
            folder = next(parent for parent in path.resolve().parents if parent.exists())
            if not _is_writable(folder):
                raise PermissionError(f"{path} can't be written, since the folder {folder} is read-only")
        elif stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(f"{path} is a folder: name a file")
        elif not _is_writable(path):
            raise PermissionError(f"{path} is read-only, so it was left as it is")
        elif _version_of(status) != self._accepted:
            if not stat.S_ISREG(status.st_mode) or (status.st_size and not self._holds_earlier_output()):
                raise ValueError(
                    f"{path} exists and isn't {self._kind}, so it was left as it is: "
                    "choose another name, or remove it"
                )
            self._accepted = _version_of(status)

    def _holds_earlier_output(self) -> bool:
        try:
            return bool(self._is_earlier(self.path))
        except (ValueError, RecursionError):
            return False


def _status_of(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _version_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_ctime_ns


def _descriptor_of(path: Path) -> int | None:
    """The descriptor of this process that a path such as /dev/stdout or /dev/fd/3 stands for."""
    descriptors, seen = Path("/proc/self/fd").resolve(), set()
    while (path := Path(os.path.realpath(path.parent), path.name)) not in seen:
        if path.parent == descriptors and path.name.isdecimal():
            return int(path.name)
        if not path.is_symlink():
            break
        seen.add(path)
        path = path.parent / path.readlink()
    return None


def _is_open_for_writing(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY


def _is_writable(path: Path) -> bool:
    """The mode counts for root too, who is the user in most containers."""
    return os.access(path, os.W_OK) and bool(path.stat().st_mode & 0o222)


def _survives_renaming(file: Path) -> bool:
    """Whether a new file can take its place with the same owner and names. A mounted file's can't."""
    status = file.stat()
    can_own = os.geteuid() == 0 or (
        status.st_uid == os.geteuid() and status.st_gid in (os.getegid(), *os.getgroups())
    )
    is_mounted = status.st_dev != file.parent.stat().st_dev
    return can_own and status.st_nlink == 1 and _is_writable(file.parent) and not is_mounted


def _overwrite(path: Path, data: bytes) -> None:
    """The part past the old end goes first, so that a full disk leaves the old content whole."""
    view, size = memoryview(data), path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(view[size:])
    except OSError:
        os.truncate(path, size)
        raise
    with path.open("r+b") as file:
        file.write(view[:size])
        file.truncate(len(data))
