"""A subject's gradients, against those that autograd derives from the spec's reference in float64."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._harness.check.arithmetic import summation, unit_roundoff
from opsmith._harness.check.compare import Finding
from opsmith._harness.check.expected import widened
from opsmith._harness.check.fixture import Fixture, as_list
from opsmith._harness.check.subjects import CallableSubject, KernelSubject, Subject
from opsmith._harness.check.trial import Outcome, finding_for
from opsmith._runtime.native import core
from opsmith._runtime.random import fill
from opsmith._spec import operand as _operand
from opsmith._torch.autograd import NoGradient, backward_of
from opsmith._torch.library import registered
from opsmith.spec import Case

Tensors = dict[str, Tensor]

_FEW_CASES = 16  # up to this many, each has its gradients checked
_PERIOD = 8  # and of more, one in this many
_MOST_ELEMENTS = 100_000
_HEADROOM = 16
_NUDGE = 2.0**-30  # so small that it hardly ever crosses a kink


class Gradients:
    """An operator's kernels share its backward, so that is checked on the first of them to pass a case."""

    def __init__(self, cases: Sequence[Case], seed: int, *, every_case: bool) -> None:
        sparingly = len(cases) > _FEW_CASES
        self._skipped = {
            case
            for index, case in enumerate(cases)
            if not every_case
            and (case._elements() > _MOST_ELEMENTS or (sparingly and (index + seed) % _PERIOD))
        }
        self._last: Fixture | None = None

    def add_to(self, outcome: Outcome, subject: Subject, fixture: Fixture, config: str) -> Outcome:
        given_outputs = any(name in fixture.case.given for name in fixture.outputs)
        if outcome.finding or fixture.case in self._skipped or fixture is self._last or given_outputs:
            return outcome
        self._last = fixture
        try:
            with torch.enable_grad():
                comparison = _Comparison(subject, fixture, config)
                # An input may lie within a rounding of a kink, such as ReLU's, but not in two draws running.
                outcome.finding = comparison.run(draw=0) and comparison.run(draw=1)
                outcome.gradients_checked = comparison.compared
        except core.Unsupported:
            pass
        except Exception as error:
            failure = finding_for(error, fixture.device)
            outcome.finding = Finding("wrong-gradient", f"computing gradients raised {failure.message}")
        return outcome


class _Comparison:
    def __init__(self, subject: Subject, fixture: Fixture, config: str) -> None:
        self._subject, self._fixture, self._config = subject, fixture, config
        self.compared = False

    def run(self, draw: int) -> Finding | None:
        fixture, seed = self._fixture, (self._fixture.seed * 2 + draw + 1) * 4096 % 2**63
        tensors = {}
        for index, (name, operand) in enumerate(fixture.case._operands().items()):
            tensors[name] = _operand.allocate(operand, fixture.dtype, fixture.device)
            _operand.draw(operand, tensors[name], seed + index, "normal")
        names = [name for name, x in tensors.items() if _is_inexact(x) and x.element_size() > 1]
        outputs = self._recorded(_leaves(tensors, names)) if names else []
        if not outputs:
            return None
        weights = [_noise(output, seed + 64 + index) for index, output in enumerate(outputs)]
        ours = self._ours(tensors, names, weights)
        try:
            yardsticks = self._yardsticks(tensors, list(ours), weights, seed)
        except (RuntimeError, ValueError):  # a reference needn't be differentiable
            return None
        self.compared = bool(yardsticks)
        for name, (truth, bound) in yardsticks.items():
            ratio = ((widened(ours[name]) - truth).abs() / bound).nan_to_num(torch.inf)
            ratio = torch.where(bound.isfinite(), ratio, 0)
            if (ratio > 1).any():
                at = tuple(int(place) for place in torch.unravel_index(ratio.argmax(), ratio.shape))
                message = (
                    f"element {list(at)} of the gradient of {name} is {ours[name][at].item():.9g}, "
                    f"and should be {truth[at].item():.9g} within {bound[at].item():.2g}"
                )
                return Finding("wrong-gradient", message, ratio=ratio)
        return None

    def _call(self, tensors: Tensors) -> list[Tensor]:
        subject, fixture = self._subject, copy.copy(self._fixture)
        fixture.arguments = fixture.case._bind(tensors)
        if isinstance(subject, KernelSubject):
            return as_list(
                core.Function(subject.operator)(**subject._arguments(fixture), kernel=self._config)
            )
        assert isinstance(subject, CallableSubject)
        args, kwargs = subject._arguments(fixture)
        return as_list(subject.function(*args, **kwargs))

    def _recorded(self, leaves: Tensors) -> list[Tensor]:
        """The subject's outputs, or none if it makes no claim to have gradients."""
        if isinstance(self._subject, KernelSubject):
            return self._call(leaves) if backward_of(registered(self._subject.operator)) else []
        try:
            outputs = self._call(leaves)
        except Exception:  # it has passed without gradients, so it is those that it refuses
            return []
        # Otherwise a gradient is PyTorch's own, of whatever part of the function happens to be PyTorch.
        return outputs if any(map(_is_written_in_python, _nodes_behind(outputs))) else []

    def _ours(self, tensors: Tensors, names: list[str], weights: list[Tensor]) -> Tensors:
        try:
            return _gradients(self._call, tensors, names, weights)
        except NoGradient as refusal:
            others = [name for name in names if name.replace(".", "_") != refusal.input]
            if len(others) in (0, len(names)):
                raise
            return self._ours(tensors, others, weights)

    def _yardsticks(
        self, tensors: Tensors, names: list[str], weights: list[Tensor], seed: int
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """Each true gradient, and how far off each of its elements may be."""
        fixture = self._fixture

        def exact(nudge: float, seed: int) -> Tensors:
            def nudged(x: Tensor, index: int) -> Tensor:
                wide = widened(x)
                return wide * (1 + nudge * _noise(wide, seed + index)) if _is_inexact(x) else x

            inputs = {name: nudged(x, index) for index, (name, x) in enumerate(tensors.items())}
            return _gradients(
                lambda leaves: fixture._reference(fixture._inputs(leaves, wide=True)),
                inputs,
                names,
                [nudged(weight, 64 + index) for index, weight in enumerate(weights)],
            )

        truths, moved = exact(0, seed), [exact(_NUDGE, seed + 128 * trial) for trial in (1, 2, 3)]
        peers = _gradients(
            lambda leaves: fixture._reference(fixture._inputs(leaves)), tensors, names, weights
        )
        rounded = [x for x in (*(tensors[name] for name in names), *weights) if _is_inexact(x)]
        terms = max(x.numel() for x in rounded)
        relative = 4 * max(unit_roundoff(x.dtype) for x in rounded)
        relative += summation(fixture.dtype, fixture.precision, fixture.on_gpu, terms).worst
        found = {}
        for name, truth in truths.items():
            if not truth.numel():
                continue
            # How far the inputs move it stands for the size of its terms, however they cancel.
            size = max(_largest(other[name] - truth) for other in moved) / _NUDGE
            limits = torch.finfo(tensors[name].dtype)
            if _HEADROOM * size < limits.max:  # else partial sums may overflow in some orders
                slack = 4 * _largest(widened(peers[name]) - truth) + limits.tiny
                bound = relative * (truth.abs() + size) + slack
                found[name] = truth, torch.where(peers[name].isfinite(), bound, torch.inf)
        return found


def _gradients(
    function: Callable[[Tensors], list[Tensor]], tensors: Tensors, names: list[str], weights: list[Tensor]
) -> Tensors:
    """Those of the weighted sum of the function's outputs."""
    leaves = _leaves(tensors, names)
    pairs = zip(function(leaves), weights, strict=True)
    parts = [(output * weight.conj()).sum().real for output, weight in pairs if output.requires_grad]
    wanted = [leaves[name] for name in names]
    return dict(zip(names, torch.autograd.grad(parts, wanted, materialize_grads=True), strict=True))


def _leaves(tensors: Mapping[str, Tensor], names: list[str]) -> Tensors:
    return {name: x.detach().requires_grad_(name in names) for name, x in tensors.items()}


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _noise(like: Tensor, seed: int) -> Tensor:
    return fill(torch.empty(like.shape, dtype=like.dtype, device=like.device), seed=seed)


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0, 0).max())


def _nodes_behind(outputs: list[Any]) -> Iterator[Any]:
    pending: list[Any] = [getattr(output, "grad_fn", None) for output in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]


def _is_written_in_python(node: object) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)
