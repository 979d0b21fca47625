"""A session whose problems are drawn at random, and which goes on when one of them fails."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from opsmith._harness import targets
from opsmith._harness.bench import draws
from opsmith._harness.bench.implementations import Implementations
from opsmith._harness.bench.results import Race, Record, Timing
from opsmith._harness.bench.runner import Benchmark
from opsmith._harness.bench.session import Session
from opsmith._harness.workload import Workload
from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.operators import is_ours, operator_of
from opsmith._spec.operand import torch_dtype

_MOST_ELEMENTS_ON_CPU = 2**18


@dataclass
class DrawSession(Session):
    draw: int = 0
    start: int = 0  #: the problems before this one have been timed by another process

    def __post_init__(self) -> None:
        if not isinstance(self.draw, int) or self.draw < 1:
            raise ValueError(f"draw is {self.draw!r}, but must be an integer of at least 1")
        if self.arguments is not None or self.shapes or self.workloads or str(self.target).endswith(".toml"):
            raise ValueError("draw chooses the cases, so it takes no arguments, shapes or workload file")
        if targets.is_function(self.target, self.like) or (
            callable(self.target) and not is_ours(self.target)
        ):
            raise ValueError("draw needs an operator, whose spec says what to draw")
        self.tune, self.compile = bool(self.tune), bool(self.compile)
        self.dtypes = list(map(torch_dtype, self.dtypes))
        super().__post_init__()
        self.record.settings["draw"] = self.draw

    def run(
        self,
        finished: Callable[[Race], object] = lambda _: None,
        starting: Callable[[int, Race], object] = lambda *_: None,
    ) -> Record:
        """`starting` gets a problem's index, and the race that stands for it if it never finishes."""
        for index in range(self.start, self.draw):
            kind, chance = draws.pick(self._kinds, self.seed, index)
            race = Race(kind.group, f"problem {index}", [Timing("untuned", "candidate", "refused")], "warm")
            try:
                workload = kind.workload(chance, self.dtypes)
                race.name = workload.name
                starting(index, race)
                if not self._suits_device(workload):
                    continue
                race = self._race(workload)
            except Exception as error:  # A spec or a kernel is anyone's code.
                race.timings[0].note = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
            self.record.races.append(race)
            finished(race)
            if not self._recovers():
                self._skip(f"the problems after {race.name}, which left the GPU unusable")
                break
        return self.record

    def _for_operators(self) -> list[Workload]:
        """The problems are drawn one at a time, since a sparse one holds its pattern."""
        self._expect_operator_options()
        self._kinds = draws.kinds_of(self.target, self.groups)
        taken = {dtype for kind in self._kinds for dtype in kind.spec.dtypes}
        if strays := [dtype for dtype in self.dtypes if dtype not in taken]:
            names = ", ".join(sorted(map(dtype_name, taken)))
            raise ValueError(f"dtype is {dtype_name(strays[0])}, but the drawn problems take {names}")
        for selector in self.kernel:
            targets.selected([each for kind in self._kinds for each in kind.operator.kernels()], selector)
        return []

    def _implementations(self) -> Implementations:
        return replace(super()._implementations(), defaults=True)

    def _measure(self, benchmark: Benchmark, workload: Workload) -> Race:
        # The count of bytes may include elements that are never read, as under a strided 1×1 convolution.
        return super()._measure(replace(benchmark, work=replace(benchmark.work, guessed=True)), workload)

    def _suits_device(self, workload: Workload) -> bool:
        if workload.case.device not in (None, self._device.type):
            self._skip(f"the problems that are only for {workload.case.device}")
            return False
        is_slow = self._device.type == "cpu" and not operator_of(workload.operator).source
        if is_slow and workload.case._elements() > _MOST_ELEMENTS_ON_CPU:
            self._skip(
                f"the problems of over {_MOST_ELEMENTS_ON_CPU:,} elements, which are too slow without a GPU"
            )
            return False
        return True

    def _recovers(self) -> bool:
        """Frees the last problem's memory, and says whether the device still works."""
        try:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
                torch.cuda.empty_cache()
        except RuntimeError:
            return False
        return True


def work(settings: Mapping[str, Any], send: Callable[[object], None]) -> None:
    """A worker's process starts here. `IsolatedDraws` reads its messages."""
    session = DrawSession(**settings)
    send(session.record)
    session.run(send, lambda index, race: send((index, race)))
    if session._recovers():  # Otherwise another process goes on, and so nothing is skipped.
        send(session.record.skipped)
