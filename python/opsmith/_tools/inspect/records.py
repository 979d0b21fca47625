"""What the analysis knows of one device function."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Instruction:
    offset: int  #: bytes from the kernel's first instruction
    listing_line: int | None  #: None unless the target was a listing
    text: str
    loop_depth: int
    source: SourceLine | None


@dataclass(frozen=True)
class Finding:
    kind: str
    certain: bool  #: False if the summary says "possibly"
    summary: str
    cause: str
    remedy: str
    loop_depth: int  #: of the first instruction
    in_inner_loop: bool
    source: SourceLine | None  #: of the first instruction that has one
    instructions: tuple[Instruction, ...]  #: those in the deepest loops first

    def __str__(self) -> str:
        return f"{self.kind}{f' at {self.source}' if self.source else ''}: {self.summary}"


@dataclass(frozen=True)
class Loop:
    offset: int
    depth: int  #: 1 for an outermost loop
    instructions: int  #: nested loops included
    innermost: bool
    hot: bool
    source: SourceLine | None
    mix: Mapping[str, int]  #: empty unless it is innermost


@dataclass(frozen=True)
class Occupancy:
    threads_per_block: int
    threads_assumed: bool  #: neither the kernel nor the caller gave a block size
    blocks_per_sm: int
    warps_per_sm: int
    max_warps_per_sm: int
    limited_by: tuple[str, ...]

    @property
    def fraction(self) -> float:
        return self.warps_per_sm / self.max_warps_per_sm


@dataclass(frozen=True)
class KernelReport:
    name: str  #: demangled
    symbol: str
    arch: str  #: empty if unknown
    registered_as: tuple[str, ...]  #: the Opsmith kernels that it belongs to
    instructions: int
    registers: int
    registers_estimated: bool  #: counted from a listing's instructions, so a lower bound
    static_shared_bytes: int | None
    dynamic_shared_bytes: int | None
    stack_bytes: int
    occupancy: Occupancy | None
    mix: Mapping[str, int]  #: counts by opcode, most frequent first
    loops: tuple[Loop, ...]  #: each followed by those nested in it
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]


class Inspected(Protocol):
    """What rendering and comparing read of an Inspection, which itself prints through them."""

    @property
    def kernels(self) -> tuple[KernelReport, ...]: ...

    @property
    def notes(self) -> tuple[str, ...]: ...


def kernel_report(fields: dict[str, Any], registered_as: tuple[str, ...], from_listing: bool) -> KernelReport:
    """Converts the engine's dict. Line numbers mean nothing in a listing that the user never saw."""

    def with_source(each: dict[str, Any]) -> dict[str, Any]:
        place = each["source"]
        return each | {"source": place and SourceLine(os.path.normpath(place[0]), place[1])}

    def finding(each: dict[str, Any]) -> Finding:
        hidden: dict[str, Any] = {} if from_listing else {"listing_line": None}
        instructions = tuple(Instruction(**with_source(site) | hidden) for site in each["instructions"])
        source = next((site.source for site in instructions if site.source), None)
        nested: dict[str, Any] = {"instructions": instructions, "source": source}
        return Finding(**each | nested)

    nested: dict[str, Any] = {
        "registered_as": registered_as,
        "occupancy": fields["occupancy"] and Occupancy(**fields["occupancy"]),
        "loops": tuple(Loop(**with_source(loop)) for loop in fields["loops"]),
        "findings": tuple(map(finding, fields["findings"])),
    }
    return KernelReport(**fields | nested)
