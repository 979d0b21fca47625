"""All the evidence about an operator in one place: accuracy, speed and machine code."""

from dataclasses import dataclass, field

from opsmith._harness.bench.results import Record
from opsmith._harness.bench.tables import Rows
from opsmith._harness.check.result import Result
from opsmith._tools.inspect.results import Finding, Inspection, KernelReport

#: Of the JSON that `opsmith report` prints.
FORMAT_VERSION = 1


@dataclass
class Report:
    target: str
    accuracy: Result
    speed: Record | None = None
    code: Inspection | None = None
    #: Why "speed" or "code" is missing.
    omitted: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Only wrong answers fail. Slow times and faults in the machine code are for the reader to weigh."""
        return self.accuracy.ok and (self.speed is None or self.speed.ok)


@dataclass(frozen=True)
class Fault:
    """One kind of finding in one kernel, whose many instantiations mostly share it."""

    title: str
    example: Finding
    function: str  #: that has the example


def owner_of(function: KernelReport) -> str:
    return ", ".join(function.registered_as) or function.name


def faults_in(code: Inspection) -> list[Fault]:
    alike: dict[tuple[str, str], list[tuple[Finding, str]]] = {}
    for function in code.kernels:
        for finding in function.findings:
            alike.setdefault((finding.kind, owner_of(function)), []).append((finding, function.name))
    faults = []
    for (kind, owner), found in alike.items():
        example, name = max(found, key=lambda each: (each[0].certain, each[0].loop_depth))
        times = f" ({len(found)} times)" if len(found) > 1 else ""
        place = f", at {example.source}" if example.source else ""
        faults.append(Fault(f"{kind} in {owner}{times}{place}", example, name))
    return faults


def code_rows(code: Inspection) -> Rows:
    """A line for each kernel, over all its device functions."""

    def span(values: list[int]) -> str:
        return "–".join(f"{value:,}" for value in sorted({min(values), max(values)}))

    kernels: dict[tuple[str, str], list[KernelReport]] = {}
    for function in code.kernels:
        kernels.setdefault((owner_of(function), function.arch), []).append(function)
    rows = [
        [
            *key,
            str(len(functions)),
            span([function.instructions for function in functions]),
            span([function.registers for function in functions]),
            span([function.stack_bytes for function in functions]),
            ", ".join(sorted({finding.kind for each in functions for finding in each.findings})) or "none",
        ]
        for key, functions in kernels.items()
    ]
    return Rows(
        ["Kernel", "Arch", ">Functions", ">Instructions", ">Registers", ">Stack bytes", "Findings"], rows
    )
