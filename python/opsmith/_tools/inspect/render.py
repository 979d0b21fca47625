"""Shows inspections as text for a terminal."""

from collections.abc import Iterator, Mapping

from rich.console import RenderableType
from rich.text import Text

from opsmith._harness.tables import Facts, counted, text, verdict
from opsmith._tools.inspect.diff import KernelChange
from opsmith._tools.inspect.results import Finding, Inspection, Instruction, KernelReport, Loop, Occupancy

_MOST_INSTRUCTIONS = 8
_MOST_OPCODES = 8
_MOST_SOURCE_LINES = 4
_LONGEST_NAME = 400


def render_inspection(inspection: Inspection) -> Iterator[RenderableType]:
    """The verdict comes first, and then the kernels that have findings."""
    findings = counted(len(inspection.findings), "finding") if inspection.findings else "no findings"
    yield verdict(f"{counted(len(inspection.kernels), 'kernel')}, {findings}", inspection.ok)
    yield from inspection.notes
    for kernel in sorted(inspection.kernels, key=lambda kernel: not kernel.findings):
        yield from ("", _title(kernel.name, kernel.arch, *kernel.registered_as))
        for finding in kernel.findings:
            yield from _finding(finding)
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
            yield from _finding(finding, "new ")
        rows = [(name.replace("_", " "), _old_and_new(*values)) for name, values in change.figures.items()]
        if change.hot_loop_mix:
            mix = (f"{opcode} {_old_and_new(*counts)}" for opcode, counts in change.hot_loop_mix.items())
            rows.append(("hot loops", ", ".join(mix)))
        for label, findings in (("fixed", change.fixed_findings), ("remains", change.remaining_findings)):
            rows += [(label, f"{finding.kind}: {finding.summary}") for finding in findings]
        yield Facts(rows)


def _old_and_new(old: int | None, new: int | None) -> str:
    return " -> ".join("unknown" if value is None else f"{value:,}" for value in (old, new))


def _title(name: str, *tags: str) -> Text:
    shown = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."
    tagged = ", ".join(filter(None, tags))
    return text(shown, "bold") + text(f"  [{tagged}]" if tagged else "", "not bold")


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


def _finding(finding: Finding, prefix: str = "") -> Iterator[RenderableType]:
    heading = Text(f"{prefix}{finding.kind}", "bold red" if finding.certain else "bold yellow")
    yield Text.assemble("  ", heading, text(f": {finding.summary}"))
    sources = list(dict.fromkeys(str(site.source) for site in finding.instructions if site.source))
    rows = [
        ("source", _first(sources, _MOST_SOURCE_LINES)),
        ("code", _first(list(map(_instruction, finding.instructions)), _MOST_INSTRUCTIONS)),
        ("cause", finding.cause),
        ("remedy", finding.remedy),
    ]
    yield Facts((row for row in rows if row[1]), indent=4)
