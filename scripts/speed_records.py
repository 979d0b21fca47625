"""Finds the newest timings of each benchmark group among the records in benchmarks/results/."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from opsmith._harness.bench import records
from opsmith._harness.bench.results import Race

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"


@dataclass(frozen=True)
class Group:
    path: Path  #: its newest record
    machine: dict[str, str]
    cases: list[Race]

    def speedups(self, candidate: str | None = None) -> list[float]:
        """Over the best peer, on the cases that the candidate ran. The default is dispatch."""
        found = (case.speedup(candidate or (case.leader.name if case.leader else "")) for case in self.cases)
        return [speedup for speedup in found if speedup]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.speedups())


def newest_groups(name: str, folder: Path = RESULTS) -> dict[str, Group]:
    """Reads `NAME-*.json` and `NAME/*.json`.

    A group's cases may be split among several records of one commit, and are then taken together.
    """
    paths: Iterable[Path] = (*folder.glob(f"{name}-*.json"), *folder.glob(f"{name}/*.json"))
    found = {path: records.read(path) for path in sorted(paths) if not path.name.endswith(".partial.json")}
    groups: dict[str, Group] = {}
    for path, record in sorted(found.items(), key=lambda item: item[1].machine["date"], reverse=True):
        for group_name, cases in record.groups.items():
            group = groups.setdefault(group_name, Group(path, record.machine, []))
            if record.machine["commit"] == group.machine["commit"]:
                known = {case.name for case in group.cases}
                group.cases.extend(case for case in cases if case.name not in known)
    return groups
