"""`opsmith.use`: a dispatch mode that sends PyTorch's products and convolutions to our kernels."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._epilogue import ACTIVATIONS
from opsmith._runtime.native import core
from opsmith._runtime.operators import has_kernel, kernels
from opsmith._runtime.usage import Decline, Usage
from opsmith._torch import aten as operators
from opsmith._torch import inheritance, products
from opsmith._torch.forms import forms_of
from opsmith._torch.library import VARIANTS, registered, registered_as
from opsmith._torch.signature import Arguments
from opsmith._torch.watching import ProductWatcher

ROUTED = (
    *("matmul", "addmm", "linear", "gated_linear", "scaled_matmul"),
    *("conv", products.SCALED_CONV, "conv_grad_input", "conv_grad_weight"),
)


class Router(ProductWatcher, inheritance.InheritedMode):
    def __init__(self, usage: Usage) -> None:
        super().__init__()
        self._usage = usage
        self._first_node = torch._C._autograd._get_sequence_nr()
        self._results: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._latest: list[int] = []  #: the keys of the last operator's results
        self._served = [name for name in ROUTED if usage.kernel and has_kernel(name, usage.kernel)]
        if usage.kernel is not None and not self._served:
            known = sorted({kernel for name in ROUTED for kernel in kernels(name)})
            raise ValueError(
                f"use: kernel is {usage.kernel!r}, which is not one of {', '.join(known)}, nor their family"
            )

    def attach_to_backward(self) -> None:
        """Call it after the block. Any node that was made there may run products, as a checkpoint's does."""
        inheritance.bequeath_since(self._first_node, list(self._results.values()), self)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # A result gets its node only after we return it. The next call is the first chance to find that,
        # while `tuning` and `deterministic` are still as they were for it.
        while self._latest:
            tensor = self._results.get(self._latest.pop())
            if tensor is not None and not tensor._is_view() and (node := tensor.grad_fn):
                inheritance.bequeath(node, self)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, Tensor) and not isinstance(each, torch.nn.Parameter):
                self._results[id(each)] = each
                self._latest.append(id(each))
        return result

    def note_left(self, operator: str, problem: str, reason: str, needs_gradient: bool) -> None:
        self._usage.declined[Decline(operator, problem, reason, "PyTorch")] += 1

    def run_product(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        entry, named = registered_as(func), operators.by_name(func, args, kwargs)
        if operators.is_candidate(func):
            return self._theirs(func, args, kwargs)
        if entry and entry.name in (*ROUTED, *VARIANTS.values()) and operators.all_plain(named):
            with torch.no_grad():  # autograd has had its turn, and will record the result
                arguments = entry.signature.unpack(args)
                return (
                    self._ours(entry.name, arguments) if entry.name in ROUTED else self._in_parts(arguments)
                )
        result, name = func(*args, **kwargs), products.public_name(func.overloadpacket.__name__)
        if self._usage.kernel is None:
            self._usage.taken[name] += 1
        else:
            reason = "`use` chooses kernels only for dense products of plain tensors"
            self._usage.declined[Decline(name, operators.summary(named), reason, "Opsmith")] += 1
        return result

    def _theirs(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        named = operators.by_name(func, args, kwargs)
        reason = operators.objection(func, named) if operators.all_plain(named) else "a tensor is a subclass"
        if not reason:
            if func.overloadpacket in operators.IN_PLACE:
                named["out"] = named["self"]
            try:
                with torch.no_grad():
                    is_product = func.overloadpacket in operators.PRODUCTS
                    return self._product(named) if is_product else self._convolution(named)
            except (TypeError, ValueError, core.Unsupported) as error:
                reason = str(error)
        return self.run_left(func, args, kwargs, reason)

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
        usage, public = self._usage, products.public_name(name)
        reason = f"it doesn't serve {public}"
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
            usage.taken[products.public_name(form.operator)] += 1
            if form.finish is None:
                return result
            return form.finish(result) if out is None else out.resize_as_(result).copy_(form.finish(result))
        if chosen and name == "gated_linear":
            return self._in_parts(arguments)[0]
        fallback: Tensor = registered(name).run(arguments | {"out": out})
        if chosen:
            usage.declined[Decline(public, operators.summary(arguments), reason, "Opsmith")] += 1
        else:
            usage.taken[public] += 1
        return fallback

    def _in_parts(self, arguments: Arguments) -> tuple[Tensor, ...]:
        """A gated layer or a training variant, by plain layers. Their sums follow the result."""
        if "up_weight" not in arguments:
            sums = self._ours("linear", arguments | {"activation": None})
            return ACTIVATIONS[arguments.get("activation")](sums), sums
        weights = arguments["gate_weight"], arguments["up_weight"]
        gate, up = (self._ours("linear", {"x": arguments["x"], "weight": weight}) for weight in weights)
        return ACTIVATIONS[arguments.get("activation", "silu")](gate).mul_(up), gate, up
