"""Shows inspections as text for a terminal."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from rich.console import RenderableType
from rich.text import Text

from opsmith._harness.tables import Facts, Rows, counted, text, verdict
from opsmith._tools.inspect.diff import KernelChange
from opsmith._tools.inspect.groups import FindingGroup, grouped, template_of
from opsmith._tools.inspect.records import Finding, Inspected, Instruction, KernelReport, Loop, Occupancy

_MOST_INSTRUCTIONS = 8
_MOST_KERNELS = 12
_MOST_OPCODES = 8
_MOST_TEMPLATES = 4
_MOST_SOURCE_LINES = 4
_LONGEST_NAME = 400


def render_inspection(inspection: Inspected) -> Iterator[RenderableType]:
    """The verdict comes first, then the findings from the most costly, and then the kernels."""
    groups = grouped(inspection.kernels)
    total = sum(len(group.findings) for group in groups)
    findings = counted(len(groups), "finding") if groups else "no findings"
    repeats = f" ({total:,} with repeats)" if total > len(groups) else ""
    yield verdict(f"{counted(len(inspection.kernels), 'kernel')}, {findings}{repeats}", not groups)
    yield from inspection.notes
    explained: set[tuple[str, str]] = set()
    for group in groups:
        worst = group.findings[0]
        yield ""
        yield from _finding(
            group.findings, _where(group), explain=(worst.cause, worst.remedy) not in explained
        )
        explained.add((worst.cause, worst.remedy))

    kernels = sorted(inspection.kernels, key=lambda kernel: not kernel.findings)
    # `kernel` can't single out one function of an operator's kernel, so those are always shown whole.
    if len(kernels) > _MOST_KERNELS and not any(kernel.registered_as for kernel in kernels):
        yield from ("", overview(kernels))
        yield text(f"Narrow --kernel to {_MOST_KERNELS} functions or fewer to see their loops.", "dim")
        return
    for kernel in kernels:
        yield from ("", _title(kernel.name, kernel.arch, *kernel.registered_as))
        yield Facts(_facts(kernel))


def render_changes(changes: list[KernelChange]) -> Iterator[RenderableType]:
    same = sum(change.status == "same" for change in changes)
    introduced = sum(len(change.new_findings) for change in changes)
    fixed = sum(len(change.fixed_findings) for change in changes)
    unchanged = f"{same} of {counted(len(changes), 'kernel')} unchanged"
    yield verdict(f"{counted(introduced, 'new finding')}, {fixed} fixed; {unchanged}", not introduced)
    for change in sorted(changes, key=lambda change: not change.new_findings):
        if change.status == "same":
            continue
        yield from ("", _title(change.name, change.arch, change.status))
        for finding in change.new_findings:
            yield from _finding([finding], prefix="  new ")
        rows = [(name.replace("_", " "), _old_and_new(*values)) for name, values in change.figures.items()]
        if change.hot_loop_mix:
            mix = (f"{opcode} {_old_and_new(*counts)}" for opcode, counts in change.hot_loop_mix.items())
            rows.append(("hot loops", ", ".join(mix)))
        for label, findings in (("fixed", change.fixed_findings), ("remains", change.remaining_findings)):
            rows += [(label, f"{finding.kind}: {finding.summary}") for finding in findings]
        yield Facts(rows)


def _old_and_new(old: int | None, new: int | None) -> str:
    return " -> ".join("unknown" if value is None else f"{value:,}" for value in (old, new))


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."


def _title(name: str, *tags: str) -> Text:
    tagged = ", ".join(filter(None, tags))
    return text(_shortened(name), "bold") + text(f"  [{tagged}]" if tagged else "", "not bold")


def overview(kernels: Iterable[KernelReport], name_of: Callable[[KernelReport], str] = template_of) -> Rows:
    """Functions with one name and architecture share a row."""

    def span(values: list[int]) -> str:
        return "–".join(f"{value:,}" for value in sorted({min(values), max(values)}))

    alike: dict[tuple[str, str], list[KernelReport]] = {}
    for kernel in kernels:
        alike.setdefault((name_of(kernel), kernel.arch), []).append(kernel)
    rows = [
        [
            *key,
            str(len(each)),
            span([kernel.instructions for kernel in each]),
            span([kernel.registers for kernel in each]),
            span([kernel.stack_bytes for kernel in each]),
            ", ".join(sorted({finding.kind for kernel in each for finding in kernel.findings})) or "none",
        ]
        for key, each in alike.items()
    ]
    figures = (">Functions", ">Instructions", ">Registers", ">Stack bytes", "Findings")
    return Rows(["Kernel", "Arch", *figures], rows)


def _facts(kernel: KernelReport) -> Iterator[tuple[str, str]]:
    yield "registers", f"{'at least ' if kernel.registers_estimated else ''}{kernel.registers}"
    sizes = {"static": kernel.static_shared_bytes, "dynamic": kernel.dynamic_shared_bytes}
    shared = ", ".join(f"{size:,} bytes {kind}" for kind, size in sizes.items() if size is not None)
    yield "shared memory", shared or "not in the listing"
    yield "stack frame", f"{kernel.stack_bytes:,} bytes"
    yield "occupancy", _occupancy(kernel.occupancy) if kernel.occupancy else "unknown for this architecture"
    yield "instructions", f"{kernel.instructions:,}"
    for loop in kernel.loops:
        yield "hot loop" if loop.hot else "loop", _loop(loop)
    for note in kernel.notes:
        yield "note", note


def _occupancy(occupancy: Occupancy) -> str:
    return (
        f"{occupancy.fraction:.0%} ({occupancy.warps_per_sm} of {occupancy.max_warps_per_sm} warps), "
        f"limited by {' and '.join(occupancy.limited_by)}; {counted(occupancy.blocks_per_sm, 'block')} of "
        f"{occupancy.threads_per_block} threads{' (assumed)' if occupancy.threads_assumed else ''}"
    )


def _loop(loop: Loop) -> str:
    source = f" ({loop.source.file.rpartition('/')[2]}:{loop.source.line})" if loop.source else ""
    heading = f"depth {loop.depth} at {loop.offset:#06x}{source}, {counted(loop.instructions, 'instruction')}"
    return f"{heading}: {_mix(loop.mix)}" if loop.mix else heading


def _mix(mix: Mapping[str, int]) -> str:
    shown = [f"{count} {opcode}" for opcode, count in mix.items()][:_MOST_OPCODES]
    others = sum(list(mix.values())[_MOST_OPCODES:])
    return ", ".join(shown + ([f"{others} other"] if others else []))


def _instruction(site: Instruction) -> str:
    return f"{site.offset:#06x}  {site.text}" + (f"  (line {site.listing_line})" if site.listing_line else "")


def _first(lines: list[str], most: int) -> str:
    return "\n".join(lines[:most] + ([f"and {len(lines) - most} more"] if len(lines) > most else []))


def _tally(names: Iterable[str]) -> list[str]:
    return [name if count == 1 else f"{name} ({count:,} times)" for name, count in Counter(names).items()]


def _where(group: FindingGroup) -> list[tuple[str, str]]:
    worst = group.kernels[0]
    name = _title(worst.name, worst.arch, *worst.registered_as).plain
    if len(group.kernels) == 1:
        return [("in", name)]
    return [("in", _first(_tally(map(template_of, group.kernels)), _MOST_TEMPLATES)), ("worst", name)]


def _finding(
    alike: Sequence[Finding], where: Iterable[tuple[str, str]] = (), prefix: str = "", explain: bool = True
) -> Iterator[RenderableType]:
    """Shows the first of the findings, with the source lines of them all."""
    finding = alike[0]
    heading = Text(f"{prefix}{finding.kind}", "bold red" if finding.certain else "bold yellow")
    times = f" ({len(alike):,} times)" if len(alike) > 1 else ""
    yield Text.assemble(heading, text(f"{times}: {finding.summary}"))
    sources = dict.fromkeys(str(site.source) for each in alike for site in each.instructions if site.source)
    rows = [
        *where,
        ("source", _first(list(sources), _MOST_SOURCE_LINES)),
        ("code", _first(list(map(_instruction, finding.instructions)), _MOST_INSTRUCTIONS)),
        ("cause", finding.cause if explain else ""),
        ("remedy", finding.remedy if explain else f"As for {finding.kind} above."),
    ]
    yield Facts((row for row in rows if row[1]), indent=4 if prefix else 2)
