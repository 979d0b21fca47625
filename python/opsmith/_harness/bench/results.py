"""What a benchmark finds. Only measurements are stored; ratios and means are derived from them."""

import statistics
from dataclasses import dataclass, field
from typing import Literal

#: Peers set the bar; candidates are measured against it; the control repeats a candidate.
Role = Literal["peer", "candidate", "control"]
Status = Literal["ok", "declined", "refused"]
Cache = Literal["cold", "partly cold", "warm"]

#: A gap this small is a tie even if the control happened to agree better.
LEAST_NOISE = 0.02


@dataclass
class Timing:
    """One contender on one case."""

    name: str
    role: Role
    status: Status = "ok"
    note: str = ""  #: why it has no time, or how to read the one it has
    seconds: float | None = None  #: the median over the rounds
    spread: float | None = None  #: their interquartile range, as a share of the median
    host_seconds: float | None = None
    workspace_bytes: int | None = None
    error: float | None = None  #: relative to the reference's result
    plan: str = ""  #: a value for `kernel=`
    launched: list[str] = field(default_factory=list)  #: the device kernels of one call


@dataclass
class Race:
    """One case."""

    group: str
    name: str
    timings: list[Timing]
    cache: Cache
    flops: float | None = None
    bytes: float | None = None
    peak_flops: float | None = None  #: the measured arithmetic rate that its floor uses
    floor_seconds: float | None = None
    control: float | None = None  #: the relative gap between the same work entered twice

    def __getitem__(self, name: str) -> Timing:
        return {timing.name: timing for timing in self.timings}[name]

    def having(self, role: Role) -> list[Timing]:
        return [timing for timing in self.timings if timing.role == role]

    @property
    def best_peer(self) -> Timing | None:
        timed = (peer for peer in self.having("peer") if peer.seconds)
        return min(timed, key=lambda peer: peer.seconds or 0, default=None)

    @property
    def leader(self) -> Timing | None:
        """The candidate that stands for the case: tuned dispatch, if that entered."""
        candidates = self.having("candidate")
        dispatched = [each for each in candidates if each.name in ("tuned", "stored")]
        return next(iter(dispatched or candidates), None)

    def speedup(self, name: str) -> float | None:
        """The best peer's time over this contender's."""
        peer, own = self.best_peer, next((each for each in self.timings if each.name == name), None)
        return peer.seconds / own.seconds if peer and peer.seconds and own and own.seconds else None

    def is_tie(self, name: str) -> bool:
        speedup = self.speedup(name)
        return speedup is not None and max(speedup, 1 / speedup) - 1 <= max(self.control or 0, LEAST_NOISE)


@dataclass(frozen=True)
class Score:
    """One candidate's speedups over a group."""

    mean: float  #: geometric
    worst: float
    worst_case: str
    cases: int  #: that have a speedup


@dataclass(repr=False)
class Record:
    """A whole run. Printing it gives the tables."""

    machine: dict[str, str]  #: date, commit, device and library versions
    settings: dict[str, str | int | bool]
    bytes_per_second: float  #: as measured
    races: list[Race] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.refusals

    @property
    def refusals(self) -> list[str]:
        """The candidates that failed, gave a wrong result or took an impossible time."""
        return [
            f"{race.name}: {timing.name}: {timing.note}"
            for race in self.races
            for timing in race.having("candidate")
            if timing.status == "refused"
        ]

    @property
    def candidates(self) -> list[str]:
        return list(dict.fromkeys(timing.name for race in self.races for timing in race.having("candidate")))

    @property
    def groups(self) -> dict[str, list[Race]]:
        groups: dict[str, list[Race]] = {}
        for race in self.races:
            groups.setdefault(race.group, []).append(race)
        return groups

    @property
    def mean_speedup(self) -> float | None:
        """Geometric, over each case's leader."""
        ratios = [ratio for race in self.races if race.leader and (ratio := race.speedup(race.leader.name))]
        return statistics.geometric_mean(ratios) if ratios else None

    def score(self, group: str, candidate: str) -> Score | None:
        speedups = [(ratio, race.name) for race in self.groups[group] if (ratio := race.speedup(candidate))]
        if not speedups:
            return None
        return Score(statistics.geometric_mean(ratio for ratio, _ in speedups), *min(speedups), len(speedups))

    def __repr__(self) -> str:
        from opsmith._harness.bench import tables

        return tables.as_text(self)
