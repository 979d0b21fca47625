"""Autotunes one workload, and says what came of it."""

import time
from dataclasses import dataclass, field
from typing import Any, Literal

from opsmith._harness.workload import Workload
from opsmith._runtime.modes import deterministic
from opsmith._runtime.native import core
from opsmith._runtime.operators import operator_of

Status = Literal["tuned", "stored", "empty", "failed", "invalid"]


@dataclass
class Result:
    name: str
    status: Status
    rank: int = 0
    winner: str | None = None  #: as `kernel=` takes it
    seconds: float | None = None  #: of one call
    race_seconds: float | None = None
    error: str | None = None
    trials: list[dict[str, Any]] = field(default_factory=list)


def run(workload: Workload, device: str, kernel: str | None = None, *, again: bool = False) -> Result:
    """A problem that can't be tuned gives a result too, so that the others still run."""
    name = workload.name if workload.from_file else f"{workload.group} {workload.name}"
    try:
        with deterministic(workload.deterministic):
            arguments = workload.stand_ins(device) | ({"kernel": kernel} if kernel else {})
            return _tune(name, operator_of(workload.operator), arguments, again)
    except (ValueError, TypeError, OSError) as error:
        return Result(name, "invalid", error=str(error))
    except (core.Unsupported, MemoryError) as error:
        return Result(name, "failed", error=str(error))


def _tune(name: str, operator: core.Operator, arguments: dict[str, Any], again: bool) -> Result:
    if not again and (stored := core.stored_winner(operator, **arguments)):
        return Result(name, "stored", winner=stored[0], seconds=stored[1])
    start = time.perf_counter()
    trials = core.autotune(operator, **arguments)
    result = Result(name, "failed", race_seconds=time.perf_counter() - start, trials=trials)
    if trials and trials[0]["outcome"] == "finalist":
        result.status, result.winner, result.seconds = "tuned", trials[0]["candidate"], trials[0]["seconds"]
    elif operator.decide(**arguments)["kernel"] is None:  # If no kernel accepts, this raises the reasons.
        result.status = "empty"
    else:
        result.error = "no candidate passed its check"
    return result
