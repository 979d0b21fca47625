"""One problem to tune, and what came of it."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from opsmith._harness.workloads import Entry, Operand, SparseOperand
from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.modes import deterministic
from opsmith._runtime.native import core

if TYPE_CHECKING:
    from opsmith.spec import Case

Status = Literal["tuned", "stored", "empty", "failed", "invalid"]


@dataclass(frozen=True)
class Job:
    name: str
    operator: str
    arguments: Callable[[str], dict[str, Any]]  #: by keyword, on a device
    deterministic: bool = False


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


def jobs_for_entries(entries: Iterable[Entry]) -> list[Job]:
    """Equal entries give one job."""
    distinct = {repr(entry): entry for entry in entries}
    return [Job(str(e), e.operator, _stand_ins_for(e), e.deterministic) for e in distinct.values()]


def job_for_case(operator: core.Operator, case: "Case") -> Job:
    name = f"{operator.name} {case} {dtype_name(case.dtypes[0])}"
    return Job(name, operator.name, lambda device: case.arguments(case.dtypes[0], device))


def _stand_ins_for(entry: Entry) -> Callable[[str], dict[str, Any]]:
    def make(device: str) -> dict[str, Any]:
        made = {
            name: core.stand_in(tensor.shape, tensor.strides, tensor.offset, tensor.dtype, device)
            for name, tensor in entry.tensors.items()
            if isinstance(tensor, Operand)
        }
        matrices = {n: x.make(device, 0) for n, x in entry.tensors.items() if isinstance(x, SparseOperand)}
        same = {name: made[other] for name, other in entry.tensors.items() if isinstance(other, str)}
        return {**made, **matrices, **same, **entry.options}

    return make


def run(job: Job, device: str, kernel: str | None, again: bool) -> Result:
    """A problem that can't be tuned gives a result too, so that it doesn't cost the others."""
    try:
        with deterministic(job.deterministic):
            arguments = job.arguments(device) | ({"kernel": kernel} if kernel else {})
            return _tune(job.name, core.find_operator(job.operator), arguments, again)
    except (ValueError, TypeError, OSError) as error:
        return Result(job.name, "invalid", error=str(error))
    except (core.Unsupported, MemoryError) as error:
        return Result(job.name, "failed", error=str(error))


def _tune(name: str, operator: core.Operator, arguments: dict[str, Any], again: bool) -> Result:
    if not again and (stored := core.stored_winner(operator, **arguments)):
        return Result(name, "stored", winner=stored[0], seconds=stored[1])
    start = time.perf_counter()
    trials = core.race(operator, **arguments)
    result = Result(name, "failed", race_seconds=time.perf_counter() - start, trials=trials)
    if trials and trials[0]["outcome"] == "finalist":
        result.status, result.winner, result.seconds = "tuned", trials[0]["candidate"], trials[0]["seconds"]
    elif operator.decide(**arguments)["kernel"] is None:  # or it raises, with each kernel's reason
        result.status = "empty"
    else:
        result.error = "no candidate passed its check"
    return result
