"""The two things that can be checked: a registered kernel, and a Python callable."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from opsmith._harness.check.fixture import BadCase, Fixture
from opsmith._harness.check.memory import Intercept, Memory
from opsmith._runtime.native import core
from opsmith.sparse._matrix import Matrix
from opsmith.spec import Spec


@dataclass(frozen=True)
class Variant:
    """A subject in one configuration, ready to run one case."""

    name: str
    call: Callable[[Fixture, Memory], Any]
    deterministic: bool = False
    tensor_cores: bool = False
    must_capture: bool = False


class Subject(Protocol):
    """Its methods, and a Variant's call, decline by raising Unsupported."""

    @property
    def name(self) -> str: ...
    @property
    def spec(self) -> Spec: ...
    def configs(self, fixture: Fixture) -> list[str]:
        """Those that it offers, with the one that would run untuned first."""

    def variant(self, fixture: Fixture, config: str) -> Variant: ...


@dataclass(frozen=True)
class KernelSubject:
    name: str
    spec: Spec
    operator: core.Operator
    settings: str = ""  #: those that every configuration must have, after a colon

    def configs(self, fixture: Fixture) -> list[str]:
        try:
            answers = self.operator.candidates(**self._arguments(fixture), kernel=self.name + self.settings)
        except (ValueError, TypeError) as error:
            raise BadCase(str(error)) from error
        if offered := [
            config for config, _ in answers["candidates"] if config.partition(":")[0] == self.name
        ]:
            return offered
        raise core.Unsupported(answers["declines"][self.name])

    def variant(self, fixture: Fixture, config: str) -> Variant:
        plan = self.operator.decide(**self._arguments(fixture), kernel=config)
        if plan["kernel"] not in (self.name, None):
            raise core.Unsupported(f"its name is a family's too, and selects {plan['kernel']}")

        def call(fixture: Fixture, memory: Memory) -> Any:
            return core.Function(self.operator, allocator=memory.empty)(
                **self._arguments(fixture), kernel=config
            )

        return Variant(config, call, plan["deterministic"], plan["tensor_cores"], must_capture=True)

    def _arguments(self, fixture: Fixture) -> dict[str, Any]:
        stated = {p["name"]: fixture.precision for p in self.operator.parameters if p["kind"] == "precision"}
        return stated | fixture.arguments


@dataclass(frozen=True)
class CallableSubject:
    name: str
    spec: Spec
    function: Callable[..., Any]

    def configs(self, fixture: Fixture) -> list[str]:
        return [self.name]

    def variant(self, fixture: Fixture, config: str) -> Variant:
        self._arguments(fixture)
        return Variant(config, self._call)

    def _call(self, fixture: Fixture, memory: Memory) -> Any:
        args, kwargs = self._arguments(fixture)
        for output in fixture.sample("normal").expected:
            memory.spoil_next(output.truth.shape, output.dtype)
        try:
            with Intercept(memory):
                result = self.function(*args, **kwargs)
            return result.values if isinstance(result, Matrix) else result
        except NotImplementedError as error:
            raise core.Unsupported(str(error) or "not implemented") from error
        except TypeError as error:
            # A builtin, or a wrapper that passes keywords on, shows only now which ones it takes.
            signature = _signature(self.function)
            if unnamed := [name for name in kwargs if not signature or name not in signature.parameters]:
                raise core.Unsupported(f"it doesn't take one of {', '.join(unnamed)}") from error
            raise

    def _arguments(self, fixture: Fixture) -> tuple[list[Any], dict[str, Any]]:
        """By name if the function has the spec's names. If not, the leading operands go by position."""
        signature, model = _signature(self.function), _signature(self.spec.reference)
        names = (
            [n for n, p in signature.parameters.items() if p.kind != p.POSITIONAL_ONLY] if signature else []
        )
        kwargs = {name: x for name, x in fixture.arguments.items() if name != "precision"}
        if "precision" in names:
            kwargs["precision"] = fixture.precision
        leading = []
        for name in model.parameters if model else list(kwargs):
            required = model and model.parameters[name].default is inspect.Parameter.empty
            if name not in kwargs or not (required or isinstance(kwargs[name], torch.Tensor)):
                break
            leading.append(name)
        args = [] if all(name in names for name in leading) else [kwargs.pop(name) for name in leading]
        try:
            if signature:
                signature.bind(*args, **kwargs)
        except TypeError as error:
            raise core.Unsupported(f"its signature doesn't fit: {error}") from error
        return args, kwargs


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    """None where it says nothing, as that of a builtin or of a wrapper that passes everything on."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return None
    return None if any(p.kind == p.VAR_POSITIONAL for p in signature.parameters.values()) else signature
