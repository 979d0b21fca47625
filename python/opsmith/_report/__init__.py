"""All the evidence about an operator in one place: accuracy, speed and machine code."""

from dataclasses import dataclass, field

from opsmith._bench.results import Record
from opsmith._bench.tables import Rows
from opsmith._check.result import Result
from opsmith._inspect.results import Inspection, KernelReport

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
        """Being slow is no failure, nor is a finding that is only a possibility."""
        faulty = self.code is not None and any(finding.certain for finding in self.code.findings)
        return self.accuracy.ok and (self.speed is None or self.speed.ok) and not faulty


def owner_of(function: KernelReport) -> str:
    return ", ".join(function.registered_as) or function.name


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
