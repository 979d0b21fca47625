"""One case at one dtype: its guarded buffers, and the data and answers that every kernel shares."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opsmith._harness.check.arithmetic import summation, unit_roundoff
from opsmith._harness.check.data import ALL_DATA, Data, fill_input
from opsmith._harness.check.expected import Exactly, Expected, WithinBounds, widened
from opsmith._harness.check.guarded import NAN_BYTE, PLAIN_BYTE, Guarded
from opsmith._harness.check.memory import Memory
from opsmith._harness.check.statistics import Statistics
from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.random import fill
from opsmith._spec.discovery import call_with
from opsmith._spec.operand import strides_of
from opsmith.spec import Case, ErrorScale, SameAs, Spec

_FEW_ELEMENTS = 1024  # PyTorch's worst error among fewer may be small by luck


class BadCase(ValueError):
    """The spec or the operator refuses a case, through no fault of a kernel."""


@dataclass(frozen=True)
class Sample:
    storages: dict[str, torch.Tensor]
    expected: list[Expected]

    @property
    def telling(self) -> bool:
        """Whether outputs of zeros would fail."""
        return any(output.telling for output in self.expected)


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


class Fixture:
    def __init__(
        self,
        spec: Spec,
        case: Case,
        dtype: torch.dtype,
        device: str,
        seed: int,
        outputs: Sequence[str],
        *,
        banded: bool = True,
    ) -> None:
        self.spec, self.case, self.dtype, self.device, self.seed = spec, case, dtype, device, seed
        self.outputs, self.banded = outputs, banded
        self.on_gpu = device != "cpu"
        self.precision: str = case.given.get("precision", "highest")
        self._operands = case._operands()
        self.buffers = {
            name: Guarded(x.shape, strides_of(x), x.dtype or dtype, device, offset=x._offset, banded=banded)
            for name, x in self._operands.items()
        }
        self.arguments = case._bind({name: buffer.tensor for name, buffer in self.buffers.items()})
        given = {name: case.given[name] for name in outputs if name in case.given}
        #: The buffers that a kernel may write.
        self.written = {
            value.argument if isinstance(value, SameAs) else name for name, value in given.items()
        }
        self.memory, self.statistics = Memory(device, banded=banded), Statistics(device)
        self._samples: dict[Data, Sample] = {}

    def twin(self, case: Case | None = None) -> "Fixture":
        """Other buffers, for the same case unless another is given."""
        return Fixture(self.spec, case or self.case, self.dtype, self.device, self.seed, self.outputs)

    def storages(self, data: Data) -> dict[str, torch.Tensor]:
        made = {}
        for index, (name, buffer) in enumerate(self.buffers.items()):
            if name in self.outputs:
                made[name] = buffer.poisoned()
                continue
            has_nan = buffer.tensor.is_floating_point() or buffer.tensor.is_complex()
            made[name] = buffer.blank(NAN_BYTE if has_nan and name not in self.written else PLAIN_BYTE)
            seed = (self.seed * len(ALL_DATA) + ALL_DATA.index(data)) * 64 + index
            finite = name.partition(".")[0] in self.spec.finite
            fill_input(self._operands[name], buffer.view_of(made[name]), data, seed, finite=finite)
        return made

    def load(self, storages: Mapping[str, torch.Tensor]) -> None:
        for name, buffer in self.buffers.items():
            buffer.load(storages[name])

    def accepted_by(self, spec: Spec) -> bool:
        return spec.accepts is None or bool(self._call("accepts", spec.accepts, self.arguments))

    def sample(self, data: Data) -> Sample:
        if data not in self._samples:
            storages = self.storages(data)
            expected = self._expected({n: b.view_of(storages[n]) for n, b in self.buffers.items()}, data)
            self._samples[data] = Sample(storages, expected)
        return self._samples[data]

    def prepare(self, kinds: Sequence[Data]) -> None:
        """Waits for the references, so that a fault or a delay in one isn't blamed on a kernel."""
        if new := [data for data in kinds if data not in self._samples]:
            for data in new:
                self.sample(data)
            self.statistics.wait()

    def _expected(self, tensors: dict[str, torch.Tensor], data: Data) -> list[Expected]:
        # Copies, so that a reference that works in place or returns its input changes nothing.
        wide = {name: widened(tensor, copy=True) for name, tensor in tensors.items()}
        peers = self._reference(self._inputs({name: tensor.clone() for name, tensor in tensors.items()}))
        scales: list[ErrorScale | None] = [None] * len(peers)
        if self.spec.error_scale and any(peer.is_floating_point() or peer.is_complex() for peer in peers):
            scales = as_list(self._call("error_scale", self.spec.error_scale, self._inputs(wide, wide=True)))
        truths = self._reference(self._inputs(wide, wide=True))
        if data == "special" and self.on_gpu and not self.spec.error_scale:
            peers = self._with_second_opinion(peers, truths, tensors)
        repeats = any(operand._broadcast for operand in self._operands.values())
        return [
            WithinBounds(
                self.statistics,
                truth,
                peer,
                scale,
                lambda terms: summation(self.dtype, self.precision, self.on_gpu, terms),
                terms=self._likely_terms(truth),
                sensitivity=0 if scale else self._sensitivity(tensors, index, truth),
                whole_inputs=data == "integer",
                zero_mean=data in ("normal", "small", "large") and not repeats,
            )
            if truth.numel() and (peer.is_floating_point() or peer.is_complex())
            else Exactly(self.statistics, truth.to(peer.dtype))
            for index, (truth, peer, scale) in enumerate(zip(truths, peers, scales, strict=True))
        ]

    def _with_second_opinion(
        self, peers: list[torch.Tensor], truths: list[torch.Tensor], tensors: dict[str, torch.Tensor]
    ) -> list[torch.Tensor]:
        """Puts in the CPU's answer where it differs on NaN, so that those elements aren't judged.

        PyTorch isn't of one mind: given an infinity, its rms_norm gives NaN on a GPU and 0 on the CPU.
        """
        on_host = {name: widened(tensor.cpu()) for name, tensor in tensors.items()}
        try:
            others = [x.to(self.device) for x in self._reference(self._inputs(on_host, wide=True))]
        except BadCase:  # a reference needn't run on the CPU
            return peers
        return [
            torch.where(other.isnan() != truth.isnan(), other, widened(peer)).to(peer.dtype)
            for peer, truth, other in zip(peers, truths, others, strict=True)
        ]

    def _inputs(self, tensors: Mapping[str, torch.Tensor], *, wide: bool = False) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.case._bind(tensors).items()
            if name not in self.outputs and not (wide and isinstance(value, torch.dtype))
        }

    def _reference(self, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
        results = as_list(self._call("reference", self.spec.reference, arguments))
        if not all(isinstance(result, torch.Tensor) for result in results):
            raise BadCase(f"the spec's reference must return tensors, but gave {type(results[0]).__name__}")
        return results

    def _call(self, role: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        try:
            return call_with(function, arguments)
        except Exception as error:
            problem = f"{self.case} at {dtype_name(self.dtype)}"
            raise BadCase(f"the spec's {role} fails on {problem}: {type(error).__name__}: {error}") from error

    def _likely_terms(self, truth: torch.Tensor) -> int:
        """The longest sum that an operator of these shapes is likely to make."""
        shapes = [operand.shape for operand in self._operands.values()]
        reduced = (math.prod(shape) // max(truth.numel(), 1) for shape in shapes)
        return max([1, *reduced, *(max(shape) for shape in shapes if len(shape) > 1)])

    def _sensitivity(self, tensors: dict[str, torch.Tensor], index: int, truth: torch.Tensor) -> float:
        """How far one more rounding of each input moves a small output."""
        if not 0 < truth.numel() < _FEW_ELEMENTS or not (truth.is_floating_point() or truth.is_complex()):
            return 0

        def nudged(tensor: torch.Tensor, seed: int) -> torch.Tensor:
            if not (tensor.is_floating_point() or tensor.is_complex()):
                return tensor.clone()
            noise = fill(torch.empty(tensor.shape, dtype=torch.float64, device=self.device), seed=seed)
            return widened(tensor) * (1 + noise * unit_roundoff(tensor.dtype) / 2)

        moves = []
        for trial in range(4):
            others = {name: nudged(x, trial * 64 + i) for i, (name, x) in enumerate(tensors.items())}
            moved = self._reference(self._inputs(others, wide=True))[index]
            moves.append((moved - truth).abs().nan_to_num(0, 0, 0).max())
        return float(torch.stack(moves).max())
