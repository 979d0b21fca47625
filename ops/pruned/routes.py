"""The ways to multiply by a pruned weight, and choosing among them by what the dispatcher says they cost.

Blocks, 2:4 and single entries are kernels of one operator, which the dispatcher itself compares. The routes
here differ in the form that they need the weight in.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsmith._harness.workload import Workload
from opsmith._jit.compiler import BuildError
from opsmith._ops.pruned.weights import Form, Frozen, Live
from opsmith._runtime.explain import _plan_lines, _to_plan
from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.modes import tuning
from opsmith._runtime.native import core
from opsmith._runtime.operators import Function
from opsmith._runtime.tracing import is_plain
from opsmith._tools.tune import autotune, extended
from opsmith._torch import compat
from opsmith.sparse._matrix import Matrix

#: The arguments of `sparse.linear` by name, apart from the weight.
Given = Mapping[str, Any]
#: A route's calls, the costliest first: operators and arguments, with placeholders for intermediates.
Steps = list[tuple[str, dict[str, Any]]]

_CACHE_SIZE = 1024
_sparse, _masked, _dense, _quantize, _scaled = map(
    Function, ("sparse_linear", "masked_linear", "linear", "quantize_rows", "scaled_matmul")
)


@dataclass(frozen=True)
class Route:
    name: str
    steps: Callable[[Any, Given, torch.dtype], Steps]  #: takes the form, and the dtype that it is used in
    run: Callable[[Any, Given], Any]


def _placeholder(form: Form, dtype: torch.dtype, *shape: int, by_columns: bool = False) -> core.Tensor:
    layout = torch.empty(shape[::-1], device="meta").t() if by_columns else torch.empty(shape, device="meta")
    return core.placeholder(shape, layout.stride(), 0, dtype_name(dtype), str(form.device))


def _kept_values_step(form: Form, pattern: Matrix, given: Given, dtype: torch.dtype) -> Steps:
    values = _placeholder(form, dtype, pattern.nnz)
    return [("sparse_linear", {**given, "W": pattern._prepared, "W_values": values})]


def _reads_weight(form: Form, given: Given) -> bool:
    """A kernel that is asked for by name is one of `sparse_linear`'s."""
    return isinstance(form, Live) and given.get("kernel") is None


def _sparse_steps(form: Any, given: Given, dtype: torch.dtype) -> Steps:
    if not _reads_weight(form, given):
        return _kept_values_step(form, form.pattern, given, dtype)
    weight = form.weight
    is_usable = is_plain(weight) and weight.dtype == dtype
    weight = weight.detach() if is_usable else _placeholder(form, dtype, *weight.shape)
    return [("masked_linear", {**given, "weight": weight, "W": form.pattern._prepared})]


def _run_sparse(form: Any, given: Given) -> Any:
    if _reads_weight(form, given):
        return _masked(**given, weight=form.weight, W=form.pattern)
    return _sparse(**given, W=form.as_sparse())


def _needs_sparse_pass(form: Frozen, given: Given) -> bool:
    return form.wide().nnz > 0 or any(given.get(x) is not None for x in ("activation", "residual", "out"))


def _int8_steps(form: Frozen, given: Given, dtype: torch.dtype) -> Steps:
    x, (n, k) = given["x"], form.pattern.shape
    m = x.numel() // k
    product = {
        "a": _placeholder(form, torch.int8, m, k),
        "b": _placeholder(form, torch.int8, k, n, by_columns=True),
        "scale_a": _placeholder(form, torch.float32, m),
        "scale_b": _placeholder(form, torch.float32, n),
        "bias": given.get("bias"),
        "out_dtype": dtype_name(dtype),
    }
    steps: Steps = [("scaled_matmul", product), ("quantize_rows", {"x": x.reshape(m, k)})]
    if _needs_sparse_pass(form, given):
        partial = _placeholder(form, dtype, *x.shape[:-1], n)
        steps += _kept_values_step(form, form.wide(), {**given, "bias": partial}, dtype)
    return steps


def _run_int8(form: Frozen, given: Given) -> Any:
    x, (n, k) = given["x"], form.pattern.shape
    (narrow_x, x_scales), (narrow, scales) = _quantize(x.reshape(-1, k)), form.as_int8()
    partial = _scaled(narrow_x, narrow.T, x_scales, scales, given.get("bias"), x.dtype).view(*x.shape[:-1], n)
    if not _needs_sparse_pass(form, given):
        return partial
    return _sparse(**{**given, "bias": partial}, W=form.wide())


SPARSE = Route("sparse", _sparse_steps, _run_sparse)
DENSE = Route(
    "dense",
    lambda form, given, dtype: [
        ("linear", {**given, "weight": _placeholder(form, dtype, *form.pattern.shape)})
    ],
    lambda form, given: _dense(**given, weight=form.as_dense()),
)
INT8 = Route("int8", _int8_steps, _run_int8)


@dataclass(frozen=True)
class Cost:
    route: Route
    steps: Steps
    seconds: float | None  #: None if a kernel gives no estimate
    measured: bool


def linear(
    form: Form, x: Any, bias: Any, activation: Any, residual: Any, precision: Any, out: Any, kernel: Any
) -> Any:
    compiling = torch.compiler.is_dynamo_compiling()
    # Choosing a route takes longer than many kernels do, so the usual calls skip that.
    if not compiling and precision is None and out is None and kernel is None:
        if isinstance(form, Live):
            if not torch.is_grad_enabled():
                weight = form.weight
                return _masked(x, weight, form.mask.on(weight.device).pattern, bias, activation, residual)
        elif (route := _cached_route(form, x, bias, activation, residual)) is SPARSE:
            return _sparse(x, form.pattern, bias, activation, residual)
        elif route is DENSE:
            core.keep_for_capture(weight := form.as_dense())
            return _dense(x, weight, bias, activation, residual)
    given = {"x": x, "bias": bias, "activation": activation, "residual": residual}
    given |= {"precision": precision, "out": out, "kernel": kernel}
    result = _choose(form, given).run(form, given)
    if not compiling and form.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        for tensor in form.private_tensors():  # The caller can't keep these alive for the graph.
            core.keep_for_capture(tensor)
    return result


def _cached_route(form: Frozen, x: Any, bias: Any, activation: Any, residual: Any) -> Route | None:
    if type(x) is not Tensor or x.is_nested or x.layout is not torch.strided or compat.is_jit_tracing():
        return None
    routes, autocast = 2 + (form.narrow is not None), compat.is_any_autocast_enabled()
    layouts = _layout_of(x), _layout_of(bias), _layout_of(activation), _layout_of(residual)
    key = *layouts, None, None, routes, autocast  # as `_choose` makes it, without `precision` and `out`
    route: Route | None
    route, tuned = form.choices.by_call.get(key, (None, False))
    return route if tuned or not core.is_tuning() else None


def main_call(form: Form, given: Given) -> tuple[str, dict[str, Any]]:
    return _steps(form, _choose(form, given), given)[0]


def describe(form: Form, given: Given) -> Iterator[str]:
    chosen = _choose(form, given)
    for cost in sorted(_costs(form, given), key=lambda cost: cost.route is not chosen):
        time = "no estimate"
        if cost.seconds is not None:
            time = f"{cost.seconds * 1e6:,.1f} µs, {'measured' if cost.measured else 'estimated'}"
        yield f"{cost.route.name}{' (chosen)' * (cost.route is chosen)}: {time}"
        for name, arguments in cost.steps:
            first, *others = _plan_lines(_to_plan(core.find_operator(name).decide(**arguments)))
            yield f"  {name} {first}"
            yield from (f"  {line}" for line in others if cost.route is chosen)


def specialize(form: Form, given: Given) -> bool:
    with torch.no_grad():
        ((name, arguments),) = _steps(form, SPARSE, {**given, "kernel": ""})
        arguments |= {"kernel": None}
        _sparse._operator.describe(**arguments)  # to refuse bad arguments as the call would
        arguments |= {"W": form.as_sparse()}
    workload, device = Workload.of_arguments(name, arguments), str(form.device)
    variants = extended.load_variants([workload], device)
    for error in variants.errors.values():
        raise BuildError(error)
    variants.cache_winner(workload, autotune.run(workload, device, again=True).winner)
    if isinstance(form, Live):  # whose calls reach the new kernel through a gather
        ((outer, outer_arguments),) = _steps(form, SPARSE, given)
        autotune.run(Workload.of_arguments(outer, outer_arguments), device, again=True)
    form.choices.by_call.clear()
    with tuning():
        _choose(form, given)
    return bool(variants.cached)


def _routes(form: Form, given: Given) -> tuple[Route, ...]:
    """Returns the routes that may serve the call."""
    x, bias = given["x"], given.get("bias")
    if given.get("kernel") is not None or not is_plain(x) or x.layout != torch.strided or x.is_nested:
        return (SPARSE,)
    if compat.are_transforms_active():  # They would wrap the tensors that costs are asked for.
        return (SPARSE,)
    tensors = (form.weight if isinstance(form, Live) else None, *given.values())
    training = torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in tensors)
    if isinstance(form, Live):
        # masked_linear has a dense kernel of its own, so the dense route only gains in the backward pass.
        return (SPARSE, DENSE) if training else (SPARSE,)
    # Rounding has no gradient, so training uses the values as they are.
    may_round = (
        form.narrow is not None
        and not training
        and x.dtype == form.dtype != torch.float64
        and x.numel() > 0
        and not torch.is_autocast_enabled(x.device.type)
        and (bias is None or (isinstance(bias, Tensor) and bias.dim() <= 1))
    )
    return (SPARSE, DENSE, INT8) if may_round else (SPARSE, DENSE)


def _last_route(form: Form, given: Given) -> Route:
    """A trace can't ask what a route costs, so it follows the last choice."""
    if given.get("kernel") is not None or not form.choices.went_dense:
        return SPARSE
    if isinstance(form, Live):
        return DENSE if form.weight.requires_grad and torch.is_grad_enabled() else SPARSE
    return DENSE if "dense" in form.held else SPARSE


def _choose(form: Form, given: Given) -> Route:
    if torch.compiler.is_dynamo_compiling() or compat.is_jit_tracing():
        return _last_route(form, given)
    x, choices, routes = given["x"], form.choices, _routes(form, given)
    if len(routes) == 1:
        return SPARSE
    layouts = (_layout_of(given.get(x)) for x in ("x", "bias", "activation", "residual", "precision", "out"))
    key = *layouts, len(routes), torch.is_autocast_enabled(x.device.type)
    route: Route | None
    route, tuned = choices.by_call.get(key, (None, False))
    if route is None or (core.is_tuning() and not tuned):
        costs = _costs(form, given)
        known = all(cost.seconds is not None for cost in costs)
        route = min(costs, key=lambda cost: cost.seconds or 0).route if known else SPARSE
        if len(choices.by_call) >= _CACHE_SIZE:
            choices.by_call.clear()
        choices.by_call[key] = route, core.is_tuning()
        choices.went_dense = route is DENSE
    return route


def _steps(form: Form, route: Route, given: Given) -> Steps:
    dtype, device = form.dtype, form.device.type
    given = {name: v.detach() if isinstance(v, Tensor) else v for name, v in given.items()}
    if torch.is_autocast_enabled(device) and dtype != torch.float64 and given.get("out") is None:
        dtype = torch.get_autocast_dtype(device)
        given = {name: v.to(dtype) if isinstance(v, Tensor) else v for name, v in given.items()}
    return route.steps(form, given, dtype)


def _costs(form: Form, given: Given) -> list[Cost]:
    """Under `tuning()`, asking for the costs autotunes each step."""
    costs = []
    for route in _routes(form, given):
        steps = _steps(form, route, given)
        times = [_time_of(core.find_operator(name), arguments) for name, arguments in steps]
        known = [seconds for seconds, _ in times if seconds is not None]
        total = sum(known) if len(known) == len(times) else None
        costs.append(Cost(route, steps, total, all(measured for _, measured in times)))
    return costs


def _layout_of(value: object) -> object:
    if value is None or isinstance(value, str):
        return value
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else type(value)


def _time_of(operator: core.Operator, arguments: dict[str, Any]) -> tuple[float | None, bool]:
    estimate = operator.decide(**arguments)["seconds"]
    stored = core.stored_winner(operator, **arguments)
    return (stored[1], True) if stored else (estimate, False)
