"""Who enters a race: for one of Opsmith's operators, or for any Python callable."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

import opsmith
from opsmith._harness.bench.accuracy import Expected, results_in
from opsmith._harness.bench.operands import Arguments, duplicate, tensors_in
from opsmith._harness.bench.peers import Peers
from opsmith._harness.bench.race import Contender, Contest, selector_of
from opsmith._harness.bench.results import Role
from opsmith._harness.bench.roofs import Work
from opsmith._harness.bench.timers import Scope
from opsmith._harness.bench.versions import Versions
from opsmith._runtime.explain import Plan, _to_plan
from opsmith._runtime.modes import _mode, tuning
from opsmith._runtime.native import core
from opsmith._runtime.operators import has_kernel
from opsmith.spec import Spec

_VENDOR_KERNELS = ("cublaslt", "cusparse")
_VENDOR_PEERS = 8

Rivals = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Call:
    """One case of an operator. Its tensors are made only when its turn comes."""

    group: str
    name: str
    operator: core.Operator
    arguments: Callable[[], Arguments]
    spec: Spec | None
    deterministic: bool = False
    positional: bool = False  #: how rivals take the arguments


@dataclass(frozen=True)
class Lineup:
    kernels: Sequence[str] = ()  #: each also enters alone
    tune: bool = True
    compile: bool = True
    rivals: Rivals = field(default_factory=dict)  #: in place of the usual peers
    versions: Versions | None = None  #: its old version, in place of the usual peers

    def contest(self, call: Call) -> tuple[Contest, list[str]]:
        """Also says what was left out."""
        operator, arguments = call.operator, call.arguments()
        contenders = [
            _rival(name, "peer", rival, call.positional, arguments) for name, rival in self.rivals.items()
        ]
        if any(parameter["kind"] == "precision" for parameter in operator.parameters):
            arguments["precision"] = arguments.get("precision") or "highest"
        try:
            answers = operator.candidates(**arguments)
        except (ValueError, TypeError) as error:
            raise type(error)(f"{error} (in the case {call.name})") from None
        omissions = []
        peers = Peers(call.spec, operator, arguments) if call.spec else None
        if not peers:
            omissions.append(f"PyTorch and the check of results, as {operator.name} has no spec")
        elif not self.rivals and not self.versions:
            contenders += peers.eager()
            if not peers.fused:
                contenders += _vendor_peers(operator, arguments)
            elif self.compile:
                contenders.append(peers.compiled())
            else:
                omissions.append("torch.compile as a peer of fused cases")
        contenders += self._versions(operator, arguments) if self.versions else self._ours(operator)
        expected = peers.expected if peers else Expected(None)
        work = _work(arguments, operator, answers["flops"], answers["bytes"])
        return Contest(call.group, call.name, arguments, contenders, expected, work), omissions

    def _ours(self, operator: core.Operator) -> list[Contender]:
        untuned = _dispatched("untuned", "candidate", operator, None, scope=partial(_mode, "untuned", True))
        tuned = _dispatched("tuned" if self.tune else "stored", "candidate", operator, None, self.tune)
        alone = [
            _dispatched(selector, "candidate", operator, selector, self.tune)
            for selector in self.kernels
            if has_kernel(operator, selector)
        ]
        return [untuned, tuned, *alone]

    def _versions(self, operator: core.Operator, arguments: Arguments) -> list[Contender]:
        assert self.versions
        roles: dict[str, Role] = {"old": "peer", "new": "candidate"}
        kernel = self.kernels[0] if self.kernels else None
        return [
            _version(self.versions, name, role, operator.name, kernel, self.tune, arguments)
            for name, role in roles.items()
        ]


def callable_contest(
    name: str,
    function: Callable[..., Any],
    rivals: Rivals,
    arguments: Arguments,
    positional: bool,
    work: Work,
) -> Contest:
    """The first rival's result counts as the right one."""
    peers = [_rival(rival, "peer", each, positional, arguments) for rival, each in rivals.items()]
    first = results_in(peers[0].call(duplicate(arguments))) if peers else []
    expected = Expected([tensor.clone() for tensor in first])  # the contenders may share an output buffer
    contenders = [*peers, _rival(name, "candidate", function, positional, arguments)]
    shapes = ", ".join("x".join(map(str, tensor.shape)) for tensor in tensors_in(arguments))
    work = replace(work, dtype=next((tensor.dtype for tensor in tensors_in(arguments)), torch.int8))
    return Contest(name, f"{name}({shapes})", arguments, contenders, expected, work)


def _rival(
    name: str, role: Role, function: Callable[..., Any], positional: bool, arguments: Arguments
) -> Contender:
    names = list(arguments)

    def call(given: Arguments) -> Any:
        if positional:
            return function(*[given[key] for key in names])
        return function(**{key: given[key] for key in names})

    return Contender(name, role, call)


def _vendor_peers(operator: core.Operator, arguments: Arguments) -> list[Contender]:
    """The data is finite, so algorithms that are right only then enter too."""
    peers = []
    for name in (kernel.name for kernel in operator.kernels() if kernel.name in _VENDOR_KERNELS):
        all_answers = (operator.candidates(**arguments, kernel=each) for each in (f"{name}:finite=1", name))
        selectors = [selector for answers in all_answers for selector, _ in answers["candidates"]]
        peers += [
            _dispatched(f"{name}#{place}", "peer", operator, selector)
            for place, selector in enumerate(selectors[:_VENDOR_PEERS], 1)
        ]
    return peers


def _plan(operator: core.Operator, kernel: str | None, tune: bool, given: Arguments) -> Plan:
    with tuning(tune):
        operator.decide(**given, kernel=kernel)
    return _to_plan(operator.decide(**given, kernel=kernel))


def _dispatched(
    name: str,
    role: Role,
    operator: core.Operator,
    kernel: str | None,
    tune: bool = False,
    scope: Scope = nullcontext,
) -> Contender:
    # The public function, so that the host time is what a user's call takes.
    function: Any = (not operator.source and getattr(opsmith, operator.name, None)) or core.Function(operator)
    plan = partial(_plan, operator, kernel, tune)
    return Contender(name, role, lambda given: function(**given, kernel=kernel), scope, plan)


def _version(
    versions: Versions, name: str, role: Role, operator: str, kernel: str | None, tune: bool, first: Arguments
) -> Contender:
    """Only one version is registered at a time, and the store keeps one's winner: so each keeps its own."""
    chosen: list[str] = []

    def plan(given: Arguments) -> Plan:
        found = _plan(core.find_operator(operator), kernel or versions.selector(operator), tune, given)
        chosen[:] = [selector_of(found)]
        return found

    @contextmanager
    def scope() -> Iterator[None]:
        with versions.registered(name):
            if chosen:  # registering forgets the plans, and planning must not be timed
                core.find_operator(operator).decide(**first, kernel=chosen[0])
            yield

    function = core.Function(core.find_operator(operator))
    return Contender(name, role, lambda given: function(**given, kernel=chosen[0]), scope, plan)


def _work(arguments: Arguments, operator: core.Operator, flops: float, traffic: float) -> Work:
    """The narrowest required input stands for the operands: not an addend, a bias or a scale."""
    required = [arguments[p["name"]] for p in operator.parameters if p["kind"] == "input" and p["required"]]
    dtype = min((tensor.dtype for tensor in required), key=lambda each: each.itemsize, default=torch.float32)
    return Work(flops, traffic, dtype, tf32=arguments.get("precision", "highest") != "highest")
