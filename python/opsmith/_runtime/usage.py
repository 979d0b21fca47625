"""What became of a model's products and convolutions, as plain data."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Taken:
    module: str  #: as `named_modules` has it; empty outside any submodule
    backward: bool
    operator: str
    fused: tuple[str, ...]  #: such as ("bias", "gelu", "residual")
    kernel: str | None  #: None if the result is empty, or the choice depends on a sparse pattern
    problem: str


@dataclass(frozen=True)
class Left:
    module: str
    backward: bool
    operator: str  #: PyTorch's
    problem: str
    reason: str


@dataclass(repr=False)
class PartitionReport:
    taken: list[Taken] = field(default_factory=list)
    #: The products and convolutions that stay with PyTorch.
    left: list[Left] = field(default_factory=list)
    #: How often each other operator occurs. Inductor compiles them.
    others: Counter[str] = field(default_factory=Counter)

    def add(self, entry: Taken | Left) -> None:
        if isinstance(entry, Taken):
            self.taken.append(entry)
        else:
            self.left.append(entry)

    def __repr__(self) -> str:
        def heading(entry: Taken | Left, *fused: str) -> str:
            place = " ".join(filter(None, [entry.module, "backward" * entry.backward]))
            return f"  {place + ': ' if place else ''}{' + '.join([entry.operator, *fused])}"

        lines = [f"Taken by Opsmith: {len(self.taken)}"]
        lines += [
            f"{heading(x, *x.fused)}{f' by {x.kernel}' if x.kernel else ''} ({x.problem})" for x in self.taken
        ]
        lines += [f"Left to PyTorch: {len(self.left)}"]
        lines += [f"{heading(x)}, because {x.reason} ({x.problem})" for x in self.left]
        if self.others:
            counts = ", ".join(f"{count} {name}" for name, count in self.others.most_common())
            lines += [f"Left to Inductor, as neither a product nor fused with one: {counts}"]
        return "\n".join(lines)


@dataclass(frozen=True)
class Decline:
    operator: str
    problem: str
    reason: str
    ran_by: str  #: "Opsmith", with a kernel of its own choice, or "PyTorch"


@dataclass(repr=False)
class Usage:
    """The calls so far in a `use` block, and in its backward passes."""

    kernel: str | None
    #: By operator, the calls that the kernel ran, or that Opsmith did if none was named.
    taken: Counter[str] = field(default_factory=Counter)
    declined: Counter[Decline] = field(default_factory=Counter)

    def __repr__(self) -> str:
        ran = ", ".join(f"{count} {name}" for name, count in self.taken.items()) or "nothing"
        lines = [f"{self.kernel or 'Opsmith'} ran {ran}, and declined {self.declined.total()}"]
        lines += [
            f"  {count} {x.operator} ({x.problem}), which {x.ran_by} ran: {x.reason}"
            for x, count in self.declined.items()
        ]
        return "\n".join(lines)
