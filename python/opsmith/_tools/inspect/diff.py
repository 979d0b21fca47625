"""Finds what changed between two inspections."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opsmith._tools.inspect.records import Finding, Inspected, KernelReport


@dataclass(frozen=True)
class KernelChange:
    name: str
    arch: str
    status: str  #: added, removed, changed or same
    figures: Mapping[str, tuple[int | None, int | None]]  #: those that differ, old and new
    hot_loop_mix: Mapping[str, tuple[int, int]]  #: likewise
    new_findings: tuple[Finding, ...]
    fixed_findings: tuple[Finding, ...]
    remaining_findings: tuple[Finding, ...]


def compare(old: Inspected, new: Inspected) -> list[KernelChange]:
    return [_change(before, after) for before, after in _pairs(old.kernels, new.kernels)]


def _pairs(
    old: tuple[KernelReport, ...], new: tuple[KernelReport, ...]
) -> Iterator[tuple[KernelReport | None, KernelReport | None]]:
    """Pairs by name and architecture, then by name without parameters. Two lone kernels always pair."""
    unpaired = dict(enumerate(old))
    partners: dict[int, KernelReport] = {}
    keys = [_full_name, _short_name] + ([lambda _: ""] if len(old) == len(new) == 1 else [])
    for key in keys:
        waiting: dict[str, list[int]] = {}
        for index, kernel in unpaired.items():
            waiting.setdefault(key(kernel), []).append(index)
        for index, kernel in enumerate(new):
            if index not in partners and (candidates := waiting.get(key(kernel))):
                partners[index] = unpaired.pop(candidates.pop(0))
    yield from ((partners.get(index), kernel) for index, kernel in enumerate(new))
    yield from ((kernel, None) for kernel in unpaired.values())


# The symbol won't do, since in an anonymous namespace it holds a hash of the file.
def _full_name(kernel: KernelReport) -> str:
    return f"{kernel.name} {kernel.arch}"


def _short_name(kernel: KernelReport) -> str:
    return kernel.name.replace("(anonymous namespace)", "").partition("(")[0]


def _figures(kernel: KernelReport) -> dict[str, int | None]:
    return {
        "registers": kernel.registers,
        "static_shared_bytes": kernel.static_shared_bytes,
        "dynamic_shared_bytes": kernel.dynamic_shared_bytes,
        "stack_bytes": kernel.stack_bytes,
        "warps_per_sm": kernel.occupancy.warps_per_sm if kernel.occupancy else None,
        "instructions": kernel.instructions,
        "loops": len(kernel.loops),
    }


def _hot_mix(kernel: KernelReport) -> Counter[str]:
    return sum((Counter(loop.mix) for loop in kernel.loops if loop.hot), Counter[str]())


def _change(old: KernelReport | None, new: KernelReport | None) -> KernelChange:
    if old is None or new is None:
        kernel = old or new
        assert kernel is not None
        introduced, fixed = (kernel.findings, ()) if new else ((), kernel.findings)
        return KernelChange(
            kernel.name, kernel.arch, "added" if new else "removed", {}, {}, introduced, fixed, ()
        )

    before, after = _figures(old), _figures(new)
    figures = {name: (before[name], after[name]) for name in before if before[name] != after[name]}
    old_mix, new_mix = _hot_mix(old), _hot_mix(new)
    mix = {op: (old_mix[op], new_mix[op]) for op in old_mix | new_mix if old_mix[op] != new_mix[op]}

    # A fault that moves into an inner loop is news.
    def known(finding: Finding) -> bool:
        return any(
            was.kind == finding.kind and was.in_inner_loop >= finding.in_inner_loop for was in old.findings
        )

    introduced = tuple(finding for finding in new.findings if not known(finding))
    remaining = tuple(filter(known, new.findings))
    fixed = tuple(was for was in old.findings if all(was.kind != finding.kind for finding in new.findings))
    status = "changed" if figures or introduced or fixed or old.mix != new.mix else "same"
    return KernelChange(new.name, new.arch, status, figures, mix, introduced, fixed, remaining)
