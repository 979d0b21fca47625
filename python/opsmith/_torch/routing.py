"""`opsmith.use`: a dispatch mode that sends PyTorch's products and convolutions to our kernels."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._runtime.native import core
from opsmith._runtime.operators import has_kernel, kernels
from opsmith._runtime.usage import Decline, Usage
from opsmith._torch import compat, modes, products
from opsmith._torch.library import registered, registered_as
from opsmith._torch.lowering import Declined, Epilogue, Form, by_name, fallbacks, lowering_of, objection
from opsmith._torch.signature import Arguments
from opsmith._torch.watching import ProductWatcher


class Router(ProductWatcher, modes.InheritedMode):
    def __init__(self, usage: Usage) -> None:
        super().__init__()
        self._usage, self._emitter = usage, _EagerEmitter(usage)
        self._first_node = compat.next_sequence_number()
        self._results: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._latest: list[int] = []  #: the keys of the last operator's results

    def attach_to_backward(self) -> None:
        """Call it after the block. Any node that was made there may run products, as a checkpoint's does."""
        modes.attach_since(self._first_node, list(self._results.values()), self)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # A result gets its node only after we return it. The next call is the first chance to find that,
        # while `tuning` and `deterministic` are still as they were for it.
        while self._latest:
            tensor = self._results.get(self._latest.pop())
            if tensor is not None and not compat.is_view(tensor) and (node := tensor.grad_fn):
                modes.attach(node, self)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, Tensor) and not isinstance(each, torch.nn.Parameter):
                self._results[id(each)] = each
                self._latest.append(id(each))
        return result

    def note_left(self, operator: str, problem: str, reason: str, needs_gradient: bool) -> None:
        self._usage.declined[Decline(operator, problem, reason, "PyTorch")] += 1

    def run_product(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        named = by_name(func, args, kwargs)
        plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in named.values() if isinstance(x, Tensor))
        if lowering := lowering_of(func):
            if not (reason := objection(lowering, named) if plain else "a tensor is a subclass"):
                try:
                    with torch.no_grad():
                        return lowering.lower(named, self._emitter, Epilogue())
                except (TypeError, ValueError, core.Unsupported, Declined) as error:
                    reason = str(error)
            return self.run_left(func, args, kwargs, reason)
        entry = registered_as(func)
        if entry and plain and (ways := fallbacks().get(entry.name)):
            with torch.no_grad():  # autograd has had its turn, and will record the result
                arguments = entry.signature.unpack(args)
                if entry.saves and ways.unfused:
                    return ways.unfused(self._emitter.operator, arguments)
                return self._emitter.operator(entry.name, arguments)
        result, name = func(*args, **kwargs), products.public_name(func)
        if self._usage.kernel is None:
            self._usage.taken[name] += 1
        else:
            reason = "`use` chooses kernels only for dense products of plain tensors"
            self._usage.declined[Decline(name, products.summary(named), reason, "Opsmith")] += 1
        return result


class _EagerEmitter:
    """Runs each call by the chosen kernel if there is a way, and otherwise by Opsmith's own choice."""

    compiling = False

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._served = [name for name in fallbacks() if usage.kernel and has_kernel(name, usage.kernel)]
        if usage.kernel is not None and not self._served:
            known = sorted({kernel for name in fallbacks() for kernel in kernels(name)})
            raise ValueError(
                f"use: kernel is {usage.kernel!r}, which is not one of {', '.join(known)}, nor their family"
            )

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    def value(self, operand: Any) -> Any:
        return operand

    channels_last = value

    def shape_of(self, operand: Tensor) -> list[Any]:
        return list(operand.shape)

    def operator(self, name: str, arguments: Arguments, fused: Sequence[str] = ()) -> Any:
        usage, entry, ways = self._usage, registered(name), fallbacks()[name]
        reason = f"it doesn't serve {entry.public_name}"
        out = arguments.get("out")
        arguments = {key: value for key, value in arguments.items() if value is not None and key != "out"}
        chosen = usage.kernel is not None and "kernel" not in arguments
        for form in (Form(name, arguments), *ways.simpler(arguments)) if chosen else ():
            if form.operator not in self._served:
                continue
            settings = {"kernel": usage.kernel, "out": None if form.finish else out}
            try:
                result = registered(form.operator).run(form.arguments | settings)
            except core.Unsupported as decline:
                reason = str(decline).splitlines()[-1].strip()
                continue
            usage.taken[registered(form.operator).public_name] += 1
            if form.finish is None:
                return result
            return form.finish(result) if out is None else out.resize_as_(result).copy_(form.finish(result))
        if chosen and ways.unfused and "up_weight" in entry.signature.roles:
            return ways.unfused(self.operator, arguments)[0]
        result = entry.run(arguments | {"out": out})
        if chosen:
            usage.declined[Decline(entry.public_name, products.summary(arguments), reason, "Opsmith")] += 1
        else:
            usage.taken[entry.public_name] += 1
        return result
