"""`opsmith.use`: a dispatch mode that sends PyTorch's products and convolutions to our kernels."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._epilogue import ACTIVATIONS
from opsmith._native import core
from opsmith._operators import has_kernel, kernels
from opsmith._reports import Decline, Usage
from opsmith._torch import aten as operators
from opsmith._torch import inheritance
from opsmith._torch.forms import forms_of
from opsmith._torch.library import VARIANTS, registered, registered_as
from opsmith._torch.signature import Arguments

ROUTED = ("matmul", "addmm", "linear", "gated_linear", "conv", "conv_grad_input", "conv_grad_weight")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Router(inheritance.InheritedMode):
    def __init__(self, usage: Usage) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._usage = usage
        self._unrecorded: list[Tensor] = []
        self._served = [name for name in ROUTED if usage.kernel and has_kernel(name, usage.kernel)]
        if usage.kernel is not None and not self._served:
            known = sorted({kernel for name in ROUTED for kernel in kernels(name)})
            raise ValueError(
                f"use: kernel is {usage.kernel!r}, which is not one of {', '.join(known)}, nor their family"
            )

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # the mode is off while a graph is compiled, and sees the calls that it then makes

    def __exit__(self, *exception: Any) -> None:
        self._pass_to_backward()
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self._pass_to_backward()
        entry = registered_as(func)
        if not operators.is_candidate(func) and not (entry and entry.name in (*ROUTED, *VARIANTS.values())):
            # Under inference_mode, linear and its like come whole.
            if torch.is_inference_mode_enabled() and _is_composite(func):
                with self:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            return func(*args, **kwargs)
        if not operators.all_plain(operators.by_name(func, args, kwargs)):
            return func(*args, **kwargs)
        with torch.no_grad():  # autograd has had its turn, and will record the result
            if entry is None:
                result = self._theirs(func, args, kwargs)
            elif entry.name in ROUTED:
                result = self._ours(entry.name, entry.signature.unpack(args))
            else:
                result = self._in_parts(entry.signature.unpack(args))
        if torch.is_grad_enabled() and isinstance(result, Tensor):
            self._unrecorded.append(result)
        return result

    def _pass_to_backward(self) -> None:
        """A result gets its autograd node only after we return it, so that is found at the next call."""
        while self._unrecorded:
            if node := self._unrecorded.pop().grad_fn:
                inheritance.bequeath(node, self)

    def _theirs(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        named = operators.by_name(func, args, kwargs)
        reason = operators.objection(func, named)
        if not reason:
            try:
                is_product = func.overloadpacket in operators.PRODUCTS
                return self._product(named) if is_product else self._convolution(named)
            except (TypeError, ValueError, core.Unsupported) as error:
                reason = str(error)
        result = func(*args, **kwargs)
        self._usage.declined[
            Decline(str(func.overloadpacket), operators.summary(named), reason, "PyTorch")
        ] += 1
        return result

    def _product(self, named: Arguments) -> Tensor:
        arguments = operators.product_arguments(named)
        return self._ours("addmm" if "c" in arguments else "matmul", arguments, named.get("out"))

    def _convolution(self, named: Arguments) -> Any:
        if any(name.startswith("out") and isinstance(x, Tensor) for name, x in named.items()):
            raise TypeError("it is given its outputs")
        x, weight, window = named["input"], named["weight"], operators.window(named)
        # Compiled code relies on results having the very strides that PyTorch would give them.
        backend = torch._C._select_conv_backend(
            x, weight, None, **window, transposed=False, output_padding=named["output_padding"]
        )
        layout = torch._C._conv_determine_backend_memory_format(x, weight, backend)
        if "grad_output" not in named:
            result = self._ours("conv", {"x": x, "weight": weight, "bias": named.get("bias"), **window})
            return result.contiguous(memory_format=layout)
        calls, grad = operators.convolution_gradients(named, lambda each: each.shape), named["grad_output"]
        results = {place: self._ours(*call).contiguous(memory_format=layout) for place, call in calls.items()}
        bias = grad.sum([0, *range(2, grad.dim())]) if named["output_mask"][2] else None
        return results.get(0), results.get(1), bias

    def _ours(self, name: str, arguments: Arguments, out: Tensor | None = None) -> Tensor:
        """By the chosen kernel if there is a way, and otherwise by Opsmith's own choice."""
        usage, reason = self._usage, f"it doesn't serve {name}"
        arguments = {key: value for key, value in arguments.items() if value is not None}
        chosen = usage.kernel is not None and "kernel" not in arguments
        for form in forms_of(name, arguments) if chosen else ():
            if form.operator not in self._served:
                continue
            settings = {"kernel": usage.kernel, "out": None if form.finish else out}
            try:
                result: Tensor = registered(form.operator).run(form.arguments | settings)
            except core.Unsupported as decline:
                reason = str(decline).splitlines()[-1].strip()
                continue
            usage.taken[form.operator] += 1
            if form.finish is None:
                return result
            return form.finish(result) if out is None else out.resize_as_(result).copy_(form.finish(result))
        if chosen and name == "gated_linear":
            return self._in_parts(arguments)[0]
        fallback: Tensor = registered(name).run(arguments | {"out": out})
        if chosen:
            usage.declined[Decline(name, operators.summary(arguments), reason, "Opsmith")] += 1
        else:
            usage.taken[name] += 1
        return fallback

    def _in_parts(self, arguments: Arguments) -> tuple[Tensor, ...]:
        """A gated layer or a training variant, by plain layers. Their sums follow the result."""
        if "up_weight" not in arguments:
            sums = self._ours("linear", arguments | {"activation": None})
            return ACTIVATIONS[arguments.get("activation")](sums), sums
        weights = arguments["gate_weight"], arguments["up_weight"]
        gate, up = (self._ours("linear", {"x": arguments["x"], "weight": weight}) for weight in weights)
        return ACTIVATIONS[arguments.get("activation", "silu")](gate).mul_(up), gate, up


@functools.cache
def _is_composite(func: Any) -> bool:
    """Whether it is nothing but calls of other operators."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return func.namespace == "aten" and has(_COMPOSITE) and not has("CPU") and not has("CUDA")
