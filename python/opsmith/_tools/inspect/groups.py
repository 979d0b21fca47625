"""Gathers the findings that one change to the source would mend, and ranks them by cost."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from opsmith._tools.inspect.records import Finding, KernelReport

#: Rough issue slots that each instruction of a finding wastes. They only order the report.
_WASTED_SLOTS = {
    "serialized-wgmma": 64,
    "slow-division": 20,
    "local-array": 6,
    "register-spill": 6,
    "dead-local-store": 4,
    "float64-in-loop": 4,
    "slow-matrix-path": 2,
}

_Found = tuple[KernelReport, Finding]


@dataclass(frozen=True)
class FindingGroup:
    findings: tuple[Finding, ...]  #: the most costly first
    kernels: tuple[KernelReport, ...]  #: the one that has each finding


def template_of(kernel: KernelReport) -> str:
    """Returns the qualified name without return type, template arguments or parameters."""
    name = kernel.name.replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", name, maxsplit=1)[0].rpartition(" ")[2] or kernel.name


def grouped(kernels: Iterable[KernelReport]) -> tuple[FindingGroup, ...]:
    """Findings with one remedy belong together if they share a template, or point at the same line."""
    found = [(kernel, finding) for kernel in kernels for finding in kernel.findings]
    found.sort(key=_cost, reverse=True)
    groups: list[list[_Found]] = []
    group_at: dict[object, list[_Found]] = {}
    for kernel, finding in found:
        places = filter(None, (finding.source, template_of(kernel)))
        keys = [(finding.kind, finding.remedy, place) for place in places]
        group = next((group_at[key] for key in keys if key in group_at), [])
        if not group:
            groups.append(group)
        group.append((kernel, finding))
        for key in keys:
            group_at.setdefault(key, group)
    return tuple(
        FindingGroup(tuple(finding for _, finding in group), tuple(kernel for kernel, _ in group))
        for group in groups
    )


def _cost(found: _Found) -> tuple[bool, bool, bool, float]:
    """Trip counts are unknown, so the place decides first, and then the share of its code that is wasted."""
    kernel, finding = found
    depth = finding.loop_depth
    wasteful = sum(site.loop_depth == depth for site in finding.instructions)
    around = sum(loop.instructions for loop in kernel.loops if loop.depth == depth) or kernel.instructions
    share = _WASTED_SLOTS.get(finding.kind, 1) * wasteful / max(around, 1)
    return finding.in_inner_loop, depth > 0, finding.certain, share
