"""Runs the compilers for one recipe, in a scratch folder.

nvcc pastes its arguments into shell commands, so it is never given a user's path or macro. It compiles a stub
that includes the user's file, and the rest goes to the preprocessor in a file of options.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from opsmith._jit.dependencies import dependencies
from opsmith._jit.progress import Progress
from opsmith._jit.recipe import Recipe, Unit, options_file
from opsmith._runtime.native import PACKAGE_FOLDER

# All other symbols are local, so two versions of a library share no static variable.
_EXPORTS = "{ global: opsmith_library_v*; local: *; };\n"


class BuildError(RuntimeError):
    """An operator didn't compile or link. The message holds the compiler's own."""

    __module__ = "opsmith"


def build(
    recipe: Recipe, progress: Progress, publish: Callable[[Path, list[Path]], Path | None]
) -> Path | None:
    """Builds the library, and calls `publish` with it and its dependencies before it is deleted."""
    usual = str(Path(tempfile.gettempdir()).resolve())
    parent = usual if re.fullmatch(r"[\w/.+-]+", usual, re.ASCII) else "/tmp"  # nvcc does see this path
    # TemporaryDirectory would also be removed by a child that was forked meanwhile, when that exited.
    scratch = Path(tempfile.mkdtemp(prefix="opsmith", dir=parent))
    try:
        return publish(*_Build(recipe, scratch, progress).run())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class _Build:
    def __init__(self, recipe: Recipe, scratch: Path, progress: Progress) -> None:
        self._recipe = recipe
        self._scratch = scratch
        self._progress = progress
        self._aliases: dict[Path, Path] = {}

    def run(self) -> tuple[Path, list[Path]]:
        recipe = self._recipe
        stems = [self._scratch / f"unit{i}" for i in range(len(recipe.units))]
        units = list(zip(recipe.units, stems, strict=True))
        self._run_all([(f"compiling {unit.file.name}", self._command(unit, stem)) for unit, stem in units])

        library = self._scratch / "library.so"
        exports = self._scratch / "exports.map"
        exports.write_text(_EXPORTS)
        objects = [f"{stem}.o" for stem in stems]
        options = ["-shared", f"-Wl,-z,defs,--version-script={exports}"]
        self._run_all([("linking", [recipe.cxx, *options, "-o", library, *objects, *recipe.link_flags])])

        read = {path for unit, stem in units for path in self._files_read(unit, stem)}
        return library, dependencies(recipe, read)

    def _command(self, unit: Unit, stem: Path) -> list[str | Path]:
        recipe = self._recipe
        stub = stem.with_suffix(".cu" if unit.nvcc_flags else ".cpp")
        stub.write_bytes(os.fsencode(f'#include <opsmith/entry.h>\n#include "{self._alias(unit.file)}"\n'))
        own_folder, *others = map(self._alias, recipe.include_paths)
        flags = [
            *unit.host_flags,
            f"-iquote{own_folder}",
            *(f"-I{folder}" for folder in (*others, self._alias(PACKAGE_FOLDER / "include"))),
            *(f"-isystem{self._alias(folder)}" for folder in recipe.system_includes),
        ]
        options = stem.with_suffix(".options")
        options.write_bytes(options_file(flags))
        files: list[str | Path] = ["-c", stub, "-o", f"{stem}.o", "-MD", "-MF", f"{stem}.d"]
        if recipe.nvcc and unit.nvcc_flags:
            return [recipe.nvcc, "-ccbin", recipe.cxx, f"-Xcompiler=@{options}", *unit.nvcc_flags, *files]
        return [recipe.cxx, f"@{options}", *files]

    def _alias(self, path: Path) -> Path:
        """Returns the path, through a symlink if it has a character that #include and ptxas reject."""
        for part in (path, *path.parents):
            if re.search(r'["\\]', part.name):
                if part not in self._aliases:
                    self._aliases[part] = self._scratch / f"link{len(self._aliases)}_"
                    self._aliases[part].symlink_to(part)
                return self._aliases[part] / path.relative_to(part)
        return path

    def _without_aliases(self, text: str) -> str:
        for path, alias in self._aliases.items():
            text = text.replace(str(alias), str(path))
        return text

    def _files_read(self, unit: Unit, stem: Path) -> list[Path]:
        rule = os.fsdecode(stem.with_suffix(".d").read_bytes()).replace("\\\n", " ")
        if not unit.nvcc_flags:  # nvcc escapes only spaces
            rule = rule.replace("$$", "$").replace("\\#", "#")
        names = re.findall(r"(?:\\[ \t]|[^ \t\n])+", rule.partition(": ")[2])
        paths = (Path(self._without_aliases(re.sub(r"\\([ \t])", r"\1", name))) for name in names)
        return [unit.file, *(path.absolute() for path in paths if path.parent != self._scratch)]

    def _run_all(self, steps: Sequence[tuple[str, Sequence[str | Path]]]) -> None:
        """Runs commands in parallel, one on each core."""
        waiting = list(enumerate(steps))
        running: list[tuple[str, subprocess.Popen[bytes], Path]] = []
        try:
            while waiting or running:
                while waiting and len(running) < len(os.sched_getaffinity(0)):
                    index, (title, command) = waiting.pop(0)
                    log = self._scratch / f"{index}.log"
                    running.append((title, self._start(command, log), log))
                self._progress.wait(", ".join(title for title, _, _ in running))
                for step in [step for step in running if step[1].poll() is not None]:
                    running.remove(step)
                    self._finish(*step)
        finally:
            for _, process, _ in running:
                process.terminate()
                process.wait()

    def _start(self, command: Sequence[str | Path], log: Path) -> subprocess.Popen[bytes]:
        environment = os.environ | {"TMPDIR": str(self._scratch)}
        with log.open("wb") as output:
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
            )

    def _finish(self, title: str, process: subprocess.Popen[bytes], log: Path) -> None:
        text = self._without_aliases(log.read_bytes().decode(errors="replace"))
        stub = rf"{re.escape(str(self._scratch))}/unit\d+\.(cu|cpp)"
        text = re.sub(rf"^In file included from {stub}:\d+:\n|,\n +from {stub}:\d+", "", text, flags=re.M)
        text = re.sub(rf' in the compilation of "{stub}"', "", text).strip()
        if process.returncode:
            text = text or f"the compiler ended with status {process.returncode}"
            raise BuildError(f"{self._recipe.source} failed to build while {title}:\n{text}")
        if text:
            self._progress.clear()
            print(text, file=sys.stderr)
