"""One case: every contender is warmed up, checked, then timed against the others."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

from opsmith._harness.bench import roofline
from opsmith._harness.bench.accuracy import Expected
from opsmith._harness.bench.operands import Arguments, Operands, tensors_in, unprepared
from opsmith._harness.bench.results import Race, Role, Timing
from opsmith._harness.bench.timers import Call, HostTimer, Refusal, Scope, Trial, timer_on
from opsmith._runtime.explain import Plan
from opsmith._runtime.native import core
from opsmith.sparse._matrix import Matrix

# A peer this far behind the best one after these rounds can't become the best, and stops there.
_HOPELESS = 1.25
_FIRST_ROUNDS = 3
_HOST_ROUNDS = 4
_BURST_SECONDS = 3e-3


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    call: Call
    scope: Scope = nullcontext  #: must be entered for `call` to mean what the name says
    #: For one of Opsmith's: tunes if it should, and says what will run.
    plan: Callable[[Arguments], Plan] | None = None


@dataclass(frozen=True)
class Contest:
    group: str
    name: str
    arguments: Arguments
    contenders: Sequence[Contender]
    expected: Expected
    work: roofline.Work


@dataclass
class _Entrant:
    contender: Contender
    timing: Timing
    trial: Trial | None = None
    plan: Plan | None = None
    hopeless: bool = False


def run(contest: Contest, device: torch.device, *, cold: bool, rounds: int, seed: int) -> Race:
    touched = contest.work.bytes or sum(t.numel() * t.itemsize for t in tensors_in(contest.arguments))
    with timer_on(device) as timer:
        operands = Operands(contest.arguments, device, touched, cold)
        entrants = [_enter(each, operands, contest.expected, timer, device) for each in contest.contenders]
        repeated = next((e for e in reversed(entrants) if e.trial and e.timing.role == "candidate"), None)
        if repeated:
            again = replace(repeated.contender, name=f"{repeated.contender.name} again", role="control")
            entrants.append(_enter(again, operands, contest.expected, timer, device))
        _time(entrants, timer, rounds, random.Random(seed))
        for entrant in entrants:
            _conclude(entrant, contest.work, device, cold=operands.cache == "cold")
            if _is_worth_preparing(entrant):
                entrant.timing.note = _preparation(entrant.contender, operands.sets[0], device)
        if device.type == "cuda":
            _time_host(entrants, operands.sets[0])

    race = Race(contest.group, contest.name, [entrant.timing for entrant in entrants], operands.cache)
    if repeated and (first := repeated.timing.seconds) and (second := entrants[-1].timing.seconds):
        race.control = max(first, second) / min(first, second) - 1
    work = _with_units_used(contest.work, entrants, device)
    race.flops, race.bytes, race.floor_seconds = work.flops, work.bytes, roofline.floor_seconds(device, work)
    race.peak_flops = roofline.flops_per_second(device, work) if work.flops else None
    return race


def _enter(
    contender: Contender, operands: Operands, expected: Expected, timer: HostTimer, device: torch.device
) -> _Entrant:
    timing = Timing(contender.name, contender.role)
    entrant = _Entrant(contender, timing)
    try:
        with contender.scope():
            operands.restore_first()
            if contender.plan:
                entrant.plan = plan = contender.plan(operands.sets[0])
                timing.plan = selector_of(plan)
                timing.workspace_bytes = plan.workspace_bytes
            contender.call(operands.sets[0])  # compiles, searches and loads
            if not contender.plan and any(isinstance(x, Matrix) for x in operands.original.values()):
                for arguments in operands.sets[1:]:  # a peer may convert each matrix once, as we prepare ours
                    contender.call(arguments)
            if device.type == "cuda" and not contender.plan:
                timing.workspace_bytes = _peak_workspace(contender.call, operands.sets[0])
            trial, result = timer.prepare(contender.call, operands, contender.scope)
            timing.launched, timing.note = trial.launched, trial.note
            timing.error = expected.measure(result)
            entrant.trial = trial
    except (core.Unsupported, NotImplementedError) as decline:
        reasons = [line.strip() for line in str(decline).splitlines()]
        timing.status, timing.note = (
            "declined",
            "; ".join(reasons[1:] if contender.plan else []) or str(decline),
        )
    except Exception as error:  # a contender is anyone's code, and the others still have a race to run
        kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
        timing.status, timing.note = "refused", kind + str(error).strip().partition("\n")[0]
    if device.type == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise RuntimeError(f"{contender.name} {timing.plan} left the GPU unusable: {error}") from None
    return entrant


def selector_of(plan: Plan) -> str:
    return ":".join(filter(None, (plan.kernel, plan.config)))


def _is_worth_preparing(entrant: _Entrant) -> bool:
    """It takes a second for a large graph, and most of cuSPARSE's algorithms are hopeless."""
    timing = entrant.timing
    return bool(entrant.plan) and not (timing.note or entrant.hopeless or timing.role == "control")


def _preparation(contender: Contender, arguments: Arguments, device: torch.device) -> str:
    """What a sparse matrix costs once, which the race leaves out."""
    wait: Callable[[], object] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    if not (matrices := unprepared(arguments)):
        return ""
    try:
        with contender.scope():
            contender.call(arguments | matrices)
    except (MemoryError, torch.OutOfMemoryError):
        return "there is no room to time the preparation of a second matrix"
    wait()
    return f"{(time.perf_counter() - start) * 1e3:.1f} ms from CSR arrays to the first result"


def _peak_workspace(call: Call, arguments: Arguments) -> int:
    """What a call takes from PyTorch's allocator beyond its result."""
    torch.cuda.reset_peak_memory_stats()
    _result = call(arguments)
    requested = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]
    return int(requested["peak"] - requested["current"])


def _time_host(entrants: Sequence[_Entrant], arguments: Arguments) -> None:
    """In turns too, since the host's speed also drifts. A burst is short enough not to fill the queue."""
    # A vendor's algorithm is called through Opsmith, so its host time would be ours again.
    timed = [
        each
        for each in entrants
        if each.timing.seconds and (each.timing.role == "candidate" or not each.plan)
    ]
    samples: list[list[float]] = [[] for _ in timed]
    for _ in range(_HOST_ROUNDS):
        for entrant, times in zip(timed, samples, strict=True):
            calls = min(max(round(_BURST_SECONDS / (entrant.timing.seconds or 1)), 2), 40)
            with entrant.contender.scope():
                for _ in range(calls):
                    start = time.perf_counter()
                    entrant.contender.call(arguments)
                    times.append(time.perf_counter() - start)
            del times[-calls]  # the first finds the host's caches cold
    for entrant, times in zip(timed, samples, strict=True):
        entrant.timing.host_seconds = statistics.median(times)


def _time(entrants: Sequence[_Entrant], timer: HostTimer, rounds: int, shuffler: random.Random) -> None:
    trials = [(entrant, entrant.trial) for entrant in entrants if entrant.trial]
    timer.interleave([trial for _, trial in trials], _FIRST_ROUNDS, shuffler)
    best = min((trial.seconds for entrant, trial in trials if entrant.timing.role == "peer"), default=0)
    # The first peer is the yardstick by which runs are compared, so it always stays.
    for entrant, trial in trials[1:]:
        entrant.hopeless = entrant.timing.role == "peer" and min(trial.samples) > _HOPELESS * best
    staying = [trial for entrant, trial in trials if not entrant.hopeless]
    for trial in staying:
        trial.samples.clear()  # those rounds also warmed the card up
    timer.interleave(staying, rounds, shuffler)


def _conclude(entrant: _Entrant, work: roofline.Work, device: torch.device, cold: bool) -> None:
    if not (trial := entrant.trial):
        return
    try:
        if device.type == "cuda":
            roofline.refuse_impossible(torch.cuda.get_device_name(device), work, trial.seconds, cold)
        entrant.timing.seconds, entrant.timing.spread = trial.seconds, trial.spread
    except Refusal as refusal:
        entrant.timing.status, entrant.timing.note = "refused", str(refusal)


def _with_units_used(
    work: roofline.Work, entrants: Sequence[_Entrant], device: torch.device
) -> roofline.Work:
    """Tensor cores set the floor if a plan uses them, or if some contender is too fast to do without."""
    plain = replace(work, tensor_cores=False)
    if not work.flops or any(entrant.plan and entrant.plan.tensor_cores for entrant in entrants):
        return work
    limit = work.flops / roofline.flops_per_second(device, plain) / _HOPELESS
    return work if any((entrant.timing.seconds or limit) < limit for entrant in entrants) else plain
