"""Runs Nsight Compute on one kernel, and keeps the few figures that say what bounds it."""

import csv
import itertools
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opsmith._runtime.machine import find_tool

#: This versions the JSON that `opsmith profile` prints.
FORMAT_VERSION = 1

_OF_PEAK = "avg.pct_of_peak_sustained_elapsed"
#: Our name for each figure, and Nsight Compute's.
METRICS = {
    "nanoseconds": "gpu__time_duration.sum",
    "compute_percent": f"sm__throughput.{_OF_PEAK}",
    "tensor_core_percent": f"sm__pipe_tensor_cycles_active.{_OF_PEAK}",
    "dram_percent": f"gpu__dram_throughput.{_OF_PEAK}",
    "l2_percent": f"lts__throughput.{_OF_PEAK}",
    "l1_and_shared_percent": f"l1tex__throughput.{_OF_PEAK}",
    "l2_hit_percent": "lts__t_sector_hit_rate.pct",
    "achieved_occupancy_percent": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "theoretical_occupancy_percent": "sm__maximum_warps_per_active_cycle_pct",
    "registers": "launch__registers_per_thread",
    "waves": "launch__waves_per_multiprocessor",
    "shared_bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "local_load_sectors": "l1tex__t_sectors_pipe_lsu_mem_local_op_ld.sum",
    "local_store_sectors": "l1tex__t_sectors_pipe_lsu_mem_local_op_st.sum",
}
#: What warps wait for.
STALLS = {
    meaning: f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio"
    for reason, meaning in {
        "long_scoreboard": "global or local memory",
        "short_scoreboard": "shared memory or a special function",
        "barrier": "a barrier",
        "membar": "a memory fence",
        "math_pipe_throttle": "a busy arithmetic pipe",
        "mio_throttle": "the shared-memory queue",
        "lg_throttle": "the global-memory queue",
        "wait": "the previous instruction",
        "no_instruction": "instruction fetch",
    }.items()
}
_UNITS = {
    "compute_percent": "arithmetic",
    "dram_percent": "DRAM bandwidth",
    "l2_percent": "L2 bandwidth",
    "l1_and_shared_percent": "L1 and shared-memory bandwidth",
}
_BUSY_PERCENT = 60  # Below this on every unit, latency bounds the kernel.
_MOST_LAUNCHES = 16

_REFUSALS = {
    "ERR_NVGPUCTRPERM": "this user may not read the GPU's performance counters. Run as root (in a "
    "container, with --cap-add SYS_ADMIN), or load the driver with "
    "NVreg_RestrictProfilingToAdminUsers=0",
    "resource was unavailable": "another tool holds the GPU's counters. Stop it, or "
    "pause DCGM with `dcgmi profile --pause`",
    "not supported on": "Nsight Compute doesn't support this GPU or its mode",
}


class CannotProfile(OSError):
    """The machine, not the kernel, is at fault."""


@dataclass(frozen=True)
class Launch:
    name: str
    grid: str
    block: str
    bound_by: str
    figures: Mapping[str, float]  #: by the keys of METRICS, without those that the GPU lacks
    stalls: Mapping[str, float]  #: cycles that a warp waits for each instruction it issues, longest first


def profile_command(command: Sequence[str], *, function: str | None, from_start: bool) -> list[Launch]:
    """Returns the first launches of `command` whose name contains `function`, longest first."""
    if (ncu := find_tool("ncu")) is None:
        raise CannotProfile("can't profile: ncu was not found. Install Nsight Compute, or put it on the PATH")
    # The clocks stay as they are: locking them needs more rights, and affects everyone on the GPU.
    options = f"--clock-control none --csv --print-units base --launch-count {_MOST_LAUNCHES}".split()
    options += ["--metrics", ",".join([*METRICS.values(), *STALLS.values()])]
    options += ["--profile-from-start", "on" if from_start else "off"]
    options += ["--kernel-name", f"regex:{re.escape(function)}"] if function else []
    environment = os.environ | {"LC_ALL": "C.UTF-8"}  # The locale decides how ncu writes numbers.
    profiled = [str(ncu), *options, *command]
    done = subprocess.run(profiled, env=environment, capture_output=True, encoding="utf-8", errors="replace")
    launches = _parse(done.stdout)
    if done.returncode != 0 or not launches:
        raise CannotProfile(f"can't profile: {_why_not(done, function)}")
    return sorted(launches, key=lambda launch: -launch.figures.get("nanoseconds", 0))


def _why_not(done: subprocess.CompletedProcess[str], function: str | None) -> str:
    errors = [line for line in (done.stdout + done.stderr).splitlines() if line.startswith("==ERROR==")]
    for sign, reason in _REFUSALS.items():
        if any(sign in line for line in errors):
            return reason
    if done.returncode == 0:
        return f"no kernel{f' whose name contains {function!r}' if function else ''} was launched"
    details = dict.fromkeys([*done.stderr.splitlines()[-10:], *errors])
    return "\n".join([f"ncu exited with status {done.returncode}", *details])


def _parse(output: str) -> list[Launch]:
    """The report has a row for each launch and metric, after whatever the program printed."""
    lines = itertools.dropwhile(lambda line: not line.startswith('"ID",'), output.splitlines())
    rows_by_launch: dict[str, list[dict[str, str]]] = {}
    for row in csv.DictReader(line for line in lines if line.startswith('"')):
        if row.get("Metric Value"):
            rows_by_launch.setdefault(row["ID"], []).append(row)
    return [_launch(rows) for rows in rows_by_launch.values()]


def _launch(rows: list[dict[str, str]]) -> Launch:
    texts = {row["Metric Name"]: row["Metric Value"].replace(",", "") for row in rows}
    values = {metric: float(text) for metric, text in texts.items() if re.fullmatch(r"\d+(\.\d+)?", text)}
    figures = {name: values[metric] for name, metric in METRICS.items() if metric in values}
    stalls = {name: values[metric] for name, metric in STALLS.items() if metric in values}
    stalls = dict(sorted(stalls.items(), key=lambda item: -item[1]))
    grid, block = rows[0].get("Grid Size", ""), rows[0].get("Block Size", "")
    return Launch(rows[0]["Kernel Name"], grid, block, _bound(figures, stalls), figures, stalls)


def _bound(figures: Mapping[str, float], stalls: Mapping[str, float]) -> str:
    busiest = max((name for name in _UNITS if name in figures), key=figures.__getitem__, default=None)
    if busiest is None:
        return "unknown: the GPU reported no throughput"
    if figures[busiest] >= _BUSY_PERCENT:
        return f"{_UNITS[busiest]}, at {figures[busiest]:.0f}% of its peak"
    if figures.get("waves", 1) < 0.5:
        return f"its size: the grid fills {figures['waves']:.0%} of the GPU"
    worst_stall = f", and warps wait most for {next(iter(stalls))}" if stalls else ""
    return f"latency: no unit reaches {_BUSY_PERCENT}%{worst_stall}"
