"""Runs under compute-sanitizer, and reads what it says."""

import re
from pathlib import Path

from opsmith._runtime.machine import find_tool

#: Each tool, with the most input elements of a case that is worth its slowness.
TOOLS = {"memcheck": 2_000_000, "racecheck": 200_000}
_PREFIX = "========="
_ROUTINE = re.compile(
    r"COMPUTE-SANITIZER$|(ERROR|RACECHECK) SUMMARY|Host Frame|Saved host|Target application|$"
)
#: A line of a hazard inside one of cuBLAS's Hopper kernels, which a caller can neither cause nor mend.
_CUBLAS_HAZARD = re.compile(r"(\w+: Race reported between|and) \w+ access at nvjet_")
_MOST_LINES = 8
#: What draws the inputs. A vendor's products can't be left out too: they then fault under the tool.
_SKIP_INPUTS = ["--kernel-name-exclude", "kns=at6native", "--kernel-name-exclude", "kns=fill_kernel"]


def launcher(tool: str, log: Path, *, skip_inputs: bool = False) -> list[str]:
    if (program := find_tool("compute-sanitizer")) is None:
        raise ValueError(f"{tool} needs compute-sanitizer, which comes with the CUDA toolkit")
    # Libraries probe the driver with calls that are meant to fail, so errors from calls aren't findings.
    options = ["--tool", tool, "--report-api-errors", "no", "--show-backtrace", "device"]
    if tool == "racecheck":
        options += ["--print-limit", "0"]  # cuBLAS's hazards could use up any limit.
        options += _SKIP_INPUTS if skip_inputs else []
    return [str(program), *options, "--log-file", str(log).replace("%", "%%")]


class Log:
    def __init__(self, path: str | Path) -> None:
        self._path = Path(path)
        self._read = 0

    def news(self) -> str:
        """Returns the start of whatever complaints were added since the last call."""
        if not self._path.exists():
            return ""
        with self._path.open("rb") as file:
            file.seek(self._read)
            text = file.read()
        self._read += len(text)
        lines = (line.removeprefix(_PREFIX).strip() for line in text.decode(errors="replace").splitlines())
        complaints = [line for line in lines if not (_ROUTINE.match(line) or _CUBLAS_HAZARD.match(line))]
        return "\n".join(line[:300] for line in complaints[:_MOST_LINES])
