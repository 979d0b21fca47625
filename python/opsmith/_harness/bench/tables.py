"""A record as rows of text, for the terminal and the report alike."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Column, Table

from opsmith._harness.bench.compare import Change
from opsmith._harness.bench.results import Race, Record, Timing


@dataclass(frozen=True)
class Rows:
    #: A heading that begins with ">" is over numbers, which go to the right.
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    def table(self) -> Table:
        columns = (
            Column(
                _printable(heading.lstrip(">")),
                justify="right" if heading[:1] == ">" else "left",
                overflow="fold",
            )
            for heading in self.headings
        )
        table = Table(*columns, box=None, pad_edge=False)
        for row in self.rows:
            table.add_row(*map(_printable, row))
        return table


def _printable(text: str) -> str:
    """Names come from users' files, whose control characters mustn't reach the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)


def figure(value: float | None, unit: float = 1) -> str:
    """Three digits or more, without an exponent."""
    if not value:
        return "–"
    value /= unit
    decimals = 2 - math.floor(math.log10(value))
    return f"{value:,.{min(max(decimals, int(value < 1000)), 6)}f}"


def percent(share: float | None, digits: int = 1) -> str:
    return "–" if share is None else f"{share:.{digits}%}"


def speedup(race: Race, name: str) -> str:
    timing = next((each for each in race.timings if each.name == name), None)
    if timing and timing.status != "ok":
        return timing.status
    ratio = race.speedup(name)
    return "–" if ratio is None else f"{'≈' * race.is_tie(name)}{ratio:.{2 if ratio >= 0.1 else 3}f}×"


def _rates(race: Race, timing: Timing) -> list[str]:
    if not (seconds := timing.seconds):
        return ["–"] * 3
    floor = race.floor_seconds and race.floor_seconds / seconds
    return [figure(race.flops, seconds * 1e12), figure(race.bytes, seconds * 1e9), percent(floor, 0)]


def _size(count: int | None) -> str:
    if not count:
        return "–" if count is None else "0"
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def race_title(race: Race) -> str:
    facts = [f"{race.cache} cache", f"control {percent(race.control)}"]
    facts += [f"floor {figure(race.floor_seconds, 1e-6)} µs"] if race.floor_seconds else []
    return f"{race.name} ({', '.join(facts)})"


def race_rows(race: Race) -> Rows:
    headings = [
        "",
        ">µs",
        ">Spread",
        ">Speedup",
        ">TFLOP/s",
        ">GB/s",
        ">Floor",
        ">Host µs",
        ">Workspace",
        ">Error",
    ]
    rows = [
        [
            timing.name,
            figure(timing.seconds, 1e-6),
            percent(timing.spread),
            "best peer" if timing is race.best_peer else speedup(race, timing.name),
            *_rates(race, timing),
            figure(timing.host_seconds, 1e-6),
            _size(timing.workspace_bytes),
            "–" if timing.error is None else f"{timing.error:.1e}",
        ]
        for timing in race.timings
        if timing.role != "control"
    ]
    return Rows(headings, rows)


def race_notes(race: Race) -> list[str]:
    """What each contender ran, or why it didn't. Those that did the same share a line."""
    said: dict[str, list[str]] = {}
    for timing in race.timings:
        launched = f"launched {' + '.join(timing.launched)}" if timing.launched else ""
        if timing.role != "control" and (
            words := "; ".join(filter(None, (timing.plan, launched, timing.note)))
        ):
            said.setdefault(words, []).append(timing.name)
    return [f"{', '.join(names)}: {words}" for words, names in said.items()]


def case_rows(record: Record, races: Sequence[Race]) -> Rows:
    """One line a case. Its rates and its kernel are those of tuned dispatch."""
    names = record.candidates
    headings = ["Case", "Best peer", ">µs", *(f">{name}" for name in names)]
    rows = []
    for race in races:
        peer, leader = race.best_peer, race.leader or Timing("", "candidate")
        rows.append(
            [
                race.name,
                peer.name if peer else "–",
                figure(peer.seconds if peer else None, 1e-6),
                *(speedup(race, name) for name in names),
                figure(leader.seconds, 1e-6),
                *_rates(race, leader),
                percent(race.control),
                leader.plan.partition(":")[0],
            ]
        )
    return Rows([*headings, ">Our µs", ">TFLOP/s", ">GB/s", ">Floor", ">Control", "Kernel"], rows)


def group_rows(record: Record) -> Rows:
    """Geometric means of the best peer's time over ours."""
    rows = []
    for group, races in record.groups.items():
        cells = []
        for name in record.candidates:
            score = record.score(group, name)
            part = f" on {score.cases}" if score and score.cases < len(races) else ""
            cells += [f"{score.mean:.3f}×{part}", f"{score.worst:.3f}×"] if score else ["–", "–"]
        control = max((race.control for race in races if race.control is not None), default=None)
        rows.append([group, str(len(races)), *cells, percent(control)])
    headings = (heading for name in record.candidates for heading in (f">{name}", ">worst"))
    return Rows(["Group", ">Cases", *headings, ">Control"], rows)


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


def preamble(record: Record) -> list[str]:
    machine, settings = record.machine, record.settings
    lines = [
        f"{machine.get('device')}, PyTorch {machine.get('torch')}; medians of {settings.get('rounds')} "
        f"interleaved rounds, {settings.get('cache')} cache.",
        "Speedup is the best peer's time over ours; ≈ marks a tie.",
    ]
    if machine.get("device", "").endswith("CPU"):
        lines.append("The cpu kernels ran. They are simple on purpose, and say nothing of speed on a GPU.")
    return lines


def remarks(record: Record) -> list[str]:
    """Whatever makes the figures less than complete."""
    lost = [
        f"No time for the peer {peer.name} on {race.name}: {peer.note}"
        for race in record.races
        for peer in race.having("peer")
        if peer.status == "refused"
    ]
    skipped = [f"Skipped {what}." for what in record.skipped]
    return [*skipped, *lost, *(f"Refused {refusal}" for refusal in record.refusals)]


def parts(record: Record, detailed: bool) -> Iterator[str | Table]:
    yield from preamble(record)
    for group, races in record.groups.items():
        if detailed:
            for race in races:
                yield from (f"\n{race_title(race)}", race_rows(race).table())
                yield from (f"  {note}" for note in race_notes(race))
        else:
            yield from (f"\n{group}", case_rows(record, races).table())
    if len(record.races) > 1:
        yield from ("", group_rows(record).table())
    if said := remarks(record):
        yield from ("", *said)


def show(console: Console, items: Iterable[str | Table]) -> None:
    """A file or a pipe has no width, so nothing is folded there."""
    if not console.is_terminal:
        console = Console(file=console.file, width=1000, markup=False, highlight=False, emoji=False)
    for item in items:
        console.print(_printable(item) if isinstance(item, str) else item)


def as_text(record: Record) -> str:
    text = io.StringIO()
    show(Console(file=text, force_terminal=False), parts(record, detailed=len(record.groups) == 1))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
