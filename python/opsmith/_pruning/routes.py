"""The ways to multiply by a pruned weight, and choosing among them by what the dispatcher says they cost.

Blocks, 2:4 and single entries are kernels of one operator, which the dispatcher itself compares. The routes
here differ in the form that they need the weight in.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsmith._explain import _plan_lines, _to_plan
from opsmith._frameworks import dtype_name
from opsmith._jit.compiler import BuildError
from opsmith._modes import tuning
from opsmith._native import core
from opsmith._pruning.forms import Forms, Selection
from opsmith._torch.handover import is_plain
from opsmith._tune import extended, jobs

#: The arguments of `sparse.linear` by name, apart from the weight.
Given = Mapping[str, Any]
#: An operator's name and its arguments, with stand-ins for those that don't exist yet. The first does most.
Steps = list[tuple[str, dict[str, Any]]]

_MOST_REMEMBERED = 1024
_sparse, _dense, _quantize, _scaled = map(
    core.find_operator, ("sparse_linear", "linear", "quantize_rows", "scaled_matmul")
)


@dataclass(frozen=True)
class Route:
    name: str
    steps: Callable[[Forms, Given, str], Steps]  #: also takes the weight's dtype
    run: Callable[[Forms, Given], Any]


def _stand_in(forms: Forms, dtype: str, *shape: int, by_columns: bool = False) -> core.Tensor:
    layout = torch.empty(shape[::-1], device="meta").t() if by_columns else torch.empty(shape, device="meta")
    return core.placeholder(shape, layout.stride(), 0, dtype, str(forms.weight.device))


def _sparse_step(forms: Forms, selection: Selection, given: Given, dtype: str) -> Steps:
    values = _stand_in(forms, dtype, selection.template.nnz)
    return [("sparse_linear", {**given, "W": selection.template._prepared, "W_values": values})]


def _needs_finishing(forms: Forms, given: Given) -> bool:
    return forms.wide.template.nnz > 0 or any(
        given.get(x) is not None for x in ("activation", "residual", "out")
    )


def _int8_steps(forms: Forms, given: Given, dtype: str) -> Steps:
    x, (n, k) = given["x"], forms.shape
    m = x.numel() // k
    product = {
        "a": _stand_in(forms, "int8", m, k),
        "b": _stand_in(forms, "int8", k, n, by_columns=True),
        "scale_a": _stand_in(forms, "float32", m),
        "scale_b": _stand_in(forms, "float32", n),
        "bias": given.get("bias"),
        "out_dtype": dtype,
    }
    steps: Steps = [("scaled_matmul", product), ("quantize_rows", {"x": x.reshape(m, k)})]
    if _needs_finishing(forms, given):
        partial = _stand_in(forms, dtype, *x.shape[:-1], n)
        steps += _sparse_step(forms, forms.wide, {**given, "bias": partial}, dtype)
    return steps


def _run_int8(forms: Forms, given: Given) -> Any:
    x, (n, k) = given["x"], forms.shape
    (narrow_x, x_scales), (narrow, scales) = _quantize(x.reshape(-1, k)), forms.as_int8()
    partial = _scaled(narrow_x, narrow.T, x_scales, scales, given.get("bias"), x.dtype).view(*x.shape[:-1], n)
    if not _needs_finishing(forms, given):
        return partial
    return _sparse(**{**given, "bias": partial}, W=forms.as_sparse(forms.wide))


SPARSE = Route(
    "sparse",
    lambda forms, given, dtype: _sparse_step(forms, forms.kept, given, dtype),
    lambda forms, given: _sparse(**given, W=forms.as_sparse(forms.kept)),
)
DENSE = Route(
    "dense",
    lambda forms, given, dtype: [("linear", {**given, "weight": _stand_in(forms, dtype, *forms.shape)})],
    lambda forms, given: _dense(**given, weight=forms.as_dense()),
)
INT8 = Route("int8", _int8_steps, _run_int8)


@dataclass(frozen=True)
class Cost:
    route: Route
    steps: Steps
    seconds: float | None  #: None if a kernel gives no estimate
    measured: bool


class Router:
    def __init__(self, forms: Forms) -> None:
        self._forms = forms
        self._chosen: dict[tuple[object, ...], tuple[Route, bool]] = {}  # and whether under tuning
        #: Whether the last choice was the dense weight, which a trace follows.
        self.went_dense = False

    def run(self, given: Given) -> Any:
        return self._choose(given).run(self._forms, given)

    def repeat(self, x: Any, bias: Any, activation: Any, residual: Any) -> Any:
        """Runs a plain call whose route is known, or gives None. `run` takes longer than many kernels do."""
        if type(x) is not Tensor or x.is_nested or x.layout is not torch.strided or core.is_tuning():
            return None
        forms = self._forms
        key = _layouts_of(x, bias, activation, residual), None, None, forms.has_narrow, False
        route, _ = self._chosen.get(key, (None, False))
        if route is SPARSE and (values := forms.held("kept")) is not None:
            pattern = forms.kept.template._prepared
            return _sparse.call_if_plain(x, pattern, bias, activation, residual, None, values, None, None)
        if route is DENSE and (weight := forms.held("dense")) is not None:
            return _dense.call_if_plain(x, weight, bias, activation, residual, None, None, None, None)
        return None

    def main_call(self, given: Given) -> tuple[str, dict[str, Any]]:
        return self._steps(self._choose(given), given)[0]

    def describe(self, given: Given) -> Iterator[str]:
        chosen = self._choose(given)
        for cost in sorted(self._costs(given), key=lambda cost: cost.route is not chosen):
            time = "no estimate"
            if cost.seconds is not None:
                time = f"{cost.seconds * 1e6:,.1f} µs, {'measured' if cost.measured else 'estimated'}"
            yield f"{cost.route.name}{' (chosen)' * (cost.route is chosen)}: {time}"
            for name, arguments in cost.steps:
                first, *others = _plan_lines(_to_plan(core.find_operator(name).decide(**arguments)))
                yield f"  {name} {first}"
                yield from (f"  {line}" for line in others if cost.route is chosen)

    def specialize(self, given: Given) -> bool:
        ((name, arguments),) = self._steps(SPARSE, given)
        _sparse.survey(**arguments)  # to refuse bad arguments as the call would
        with torch.no_grad():
            arguments |= {"W": self._forms.as_sparse(self._forms.kept)}
        job, device = jobs.Job(name, name, lambda _: arguments), str(self._forms.weight.device)
        entrants = extended.enter([job], device, None, lambda _: None)
        for error in entrants.errors.values():
            raise BuildError(error)
        entrants.keep(job, jobs.run(job, device, None, again=True).winner)
        self._chosen.clear()
        with tuning():
            self._choose(given)
        return bool(entrants.kept)

    def _choose(self, given: Given) -> Route:
        x = given["x"]
        if given.get("kernel") is not None or not is_plain(x) or x.layout != torch.strided or x.is_nested:
            return SPARSE
        if torch._C._is_tracing():  # which would record the asking
            return DENSE if self.went_dense else SPARSE
        key = (
            _layouts_of(x, given.get("bias"), given.get("activation"), given.get("residual")),
            *(_layout_of(given.get(name)) for name in ("precision", "out")),
            self._allows_int8(given),
            torch.is_autocast_enabled(x.device.type),
        )
        route, tuned = self._chosen.get(key, (None, False))
        if route is None or (core.is_tuning() and not tuned):
            costs = self._costs(given)
            known = all(cost.seconds is not None for cost in costs)
            route = min(costs, key=lambda cost: cost.seconds or 0).route if known else SPARSE
            if len(self._chosen) >= _MOST_REMEMBERED:
                self._chosen.clear()
            self._chosen[key] = route, core.is_tuning()
            self.went_dense = route is DENSE
        return route

    def _allows_int8(self, given: Given) -> bool:
        """Rounding has no gradient, so training uses the weight as it is."""
        if not self._forms.has_narrow or self._forms.weight.dtype == torch.float64:
            return False
        x, bias = given["x"], given.get("bias")
        if not isinstance(x, Tensor) or not x.numel() or torch.is_autocast_enabled(x.device.type):
            return False
        tensors = [each for each in (self._forms.weight, *given.values()) if isinstance(each, Tensor)]
        training = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        return not training and (bias is None or (isinstance(bias, Tensor) and bias.dim() <= 1))

    def _steps(self, route: Route, given: Given) -> Steps:
        dtype, device = self._forms.weight.dtype, self._forms.weight.device.type
        given = {name: v.detach() if isinstance(v, Tensor) else v for name, v in given.items()}
        if torch.is_autocast_enabled(device) and dtype != torch.float64 and given.get("out") is None:
            dtype = torch.get_autocast_dtype(device)
            given = {name: v.to(dtype) if isinstance(v, Tensor) else v for name, v in given.items()}
        return route.steps(self._forms, given, dtype_name(dtype))

    def _costs(self, given: Given) -> list[Cost]:
        """Under `tuning()`, this is what races each step's kernels."""
        costs = []
        for route in (SPARSE, DENSE, INT8)[: 1 if given.get("kernel") else 2 + self._allows_int8(given)]:
            steps = self._steps(route, given)
            times = [_time_of(core.find_operator(name), arguments) for name, arguments in steps]
            known = [seconds for seconds, _ in times if seconds is not None]
            total = sum(known) if len(known) == len(times) else None
            costs.append(Cost(route, steps, total, all(measured for _, measured in times)))
        return costs


def _layouts_of(x: object, bias: object, activation: object, residual: object) -> object:
    return _layout_of(x), _layout_of(bias), _layout_of(activation), _layout_of(residual)


def _layout_of(value: object) -> object:
    if value is None or isinstance(value, str):
        return value
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else type(value)


def _time_of(operator: core.Operator, arguments: dict[str, Any]) -> tuple[float | None, bool]:
    estimate = operator.decide(**arguments)["seconds"]
    stored = core.stored_winner(operator, **arguments)
    return (stored[1], True) if stored else (estimate, False)
