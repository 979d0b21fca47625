"""Times two versions of one source in one process. They define the same names, so they take turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from opsmith._harness.subjects import Call, KernelSubject, selector_of
from opsmith._jit.load import binary_of
from opsmith._runtime.explain import Plan
from opsmith._runtime.native import core
from opsmith._spec.case import Arguments


class Version:
    """This Subject registers the build of `path` in place of `source`, for as long as its scope lasts."""

    def __init__(
        self, source: str, operator: str, kernel: str | None, tune: bool, name: str, path: str
    ) -> None:
        self.name, self._source, self._operator, self._kernel, self._tune = (
            name,
            source,
            operator,
            kernel,
            tune,
        )
        self._binary, self._current_binary = binary_of(path), binary_of(source)
        self._chosen: tuple[KernelSubject, Arguments] | None = None

    @contextmanager
    def scope(self) -> Iterator[None]:
        core.load_library(self._binary, self._source)
        try:
            if self._chosen:  # Registering forgets the plans, and planning must not be timed.
                self._chosen[0].plan(self._chosen[1])
            yield
        finally:
            if self._binary != self._current_binary:
                core.load_library(self._current_binary, self._source)

    def plan(self, arguments: Arguments) -> Plan:
        """The store keeps only one version's winner, so each version remembers its own."""
        operator = core.find_operator(self._operator)
        subject = KernelSubject(
            self.name, operator, self._kernel or self._selector(operator), tune=self._tune
        )
        plan = subject.plan(arguments)
        self._chosen = replace(subject, selector=selector_of(plan), tune=False), arguments
        return plan

    def bind(self, arguments: Arguments) -> Call:
        assert self._chosen
        return self._chosen[0].bind(arguments)

    def _selector(self, operator: core.Operator) -> str | None:
        """If the source only adds kernels to the operator, they must be asked for by name."""
        if operator.source == self._source:
            return None
        names = [kernel.name for kernel in operator.kernels() if kernel.source == self._source]
        families = {name.partition(".")[0] for name in names}
        others = {k.name.partition(".")[0] for k in operator.kernels() if k.source != self._source}
        if len(names) == 1:
            return names[0]
        if len(families) == 1 and not families & others:
            return families.pop()
        raise ValueError(f"it adds {len(names)} kernels to {operator.name}: choose one with --kernel")
