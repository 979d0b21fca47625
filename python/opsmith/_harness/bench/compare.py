"""Compares two records, and tells a regression from noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from opsmith._harness.bench.results import LEAST_NOISE, Race, Record, Timing
from opsmith._harness.tables import Rows, figure, percent

Verdict = Literal["slower", "faster", "same", "broken", "fixed", "added", "removed"]


@dataclass(frozen=True)
class Change:
    group: str
    case: str
    contender: str
    verdict: Verdict
    old_seconds: float | None = None
    new_seconds: float | None = None
    drift: float | None = None  #: the first peer's new time over its old one
    noise: float | None = None

    @property
    def is_regression(self) -> bool:
        return self.verdict in ("slower", "broken")


def compare(old: Record, new: Record) -> list[Change]:
    for what, before, after in (("device", old.machine, new.machine), ("cache", old.settings, new.settings)):
        if (first := before.get(what)) != (second := after.get(what)):
            raise ValueError(f"the records can't be compared: one's {what} is {first}, the other's {second}")
    olds, news = _candidates(old), _candidates(new)
    if olds.keys().isdisjoint(news):
        raise ValueError("the records can't be compared: they have no case and candidate in common")
    changes = []
    for key in news | olds:
        if key in olds and key in news:
            changes.append(_change(*olds[key], *news[key]))
        else:
            changes.append(Change(*key[:3], "added" if key in news else "removed"))
    return changes


def _candidates(record: Record) -> dict[tuple[str, str, str, int], tuple[Race, Timing]]:
    """The key is the group, case and candidate, and a count that keeps cases of one name apart."""
    found: dict[tuple[str, str, str, int], tuple[Race, Timing]] = {}
    for race in record.races:
        for timing in race.having("candidate"):
            repeat = 0
            while (key := (race.group, race.name, timing.name, repeat)) in found:
                repeat += 1
            found[key] = (race, timing)
    return found


def _change(old_race: Race, old: Timing, new_race: Race, new: Timing) -> Change:
    """A change counts if it exceeds the noise both as measured and once the machine's drift is taken out."""
    names = (new_race.group, new_race.name, new.name)
    verdict: Verdict
    if not old.seconds or not new.seconds:
        verdict = "broken" if old.seconds else "fixed" if new.seconds else "same"
        return Change(*names, verdict, old.seconds, new.seconds)
    controls = (old_race.control or 0) + (new_race.control or 0)
    noise = max(LEAST_NOISE, controls, ((old.spread or 0) + (new.spread or 0)) / 2)
    drift = _drift(old_race, new_race)
    ratios = (new.seconds / old.seconds, new.seconds / old.seconds / (drift or 1))
    verdict = "slower" if min(ratios) > 1 + noise else "faster" if max(ratios) < 1 / (1 + noise) else "same"
    return Change(*names, verdict, old.seconds, new.seconds, drift, noise)


def _drift(old: Race, new: Race) -> float | None:
    before = {peer.name: peer.seconds for peer in old.having("peer")}
    for peer in new.having("peer"):
        if peer.seconds and (seconds := before.get(peer.name)):
            return peer.seconds / seconds
    return None


def change_rows(changes: Sequence[Change]) -> Rows:
    def change(ratio: float | None) -> str:
        return f"{ratio - 1:+.1%}" if ratio else "–"

    rows = [
        [
            each.group,
            each.case,
            each.contender,
            figure(each.old_seconds, 1e-6),
            figure(each.new_seconds, 1e-6),
            change(each.old_seconds and each.new_seconds and each.new_seconds / each.old_seconds),
            change(each.drift),
            percent(each.noise),
            each.verdict,
        ]
        for each in changes
    ]
    return Rows(["Group", "Case", "", ">Old µs", ">New µs", ">Change", ">Peer's", ">Noise", "Verdict"], rows)
