"""Putting our operators in place of the products and convolutions of a graph that Inductor will compile."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_arg

from opsmith._runtime.modes import tuning
from opsmith._runtime.native import core
from opsmith._runtime.usage import Left, PartitionReport, Taken
from opsmith._torch import aten as operators
from opsmith._torch import products
from opsmith._torch.calls import call_for
from opsmith._torch.graphs import RESHAPES, Builder, aten, is_tensor, same, value
from opsmith._torch.layouts import Layouts
from opsmith._torch.library import VARIANTS, registered, registered_as
from opsmith._torch.matching import SHIFTS, Match, match_from
from opsmith._torch.shapes import placeholders
from opsmith._torch.signature import Arguments


class Declined(Exception):
    """Its message says why."""


def partition(graph: Graph, report: PartitionReport, *, backward: bool = False) -> None:
    if fake_mode := detect_fake_mode([node.meta.get("val") for node in graph.nodes]):
        with fake_mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
            Partitioner(graph, report, backward=backward).run()


class Partitioner:
    """Rewrites one graph in place, under its fake mode, and adds what it did to the report."""

    def __init__(self, graph: Graph, report: PartitionReport, *, backward: bool = False) -> None:
        self._graph, self._report, self._backward = graph, report, backward
        self._layouts = Layouts(graph)
        self._replaced: dict[Node, Node] = {}

    def run(self) -> None:
        # A call takes the place of the last node that it covers, since only there are all its operands ready.
        matches = {match.last: match for match in self._matches()}
        for node in list(self._graph.nodes):
            if node._erased:
                continue
            self._layouts.visit(node)
            if match := matches.get(node):
                self._take(match)
        self._graph.lint()

    def _matches(self) -> list[Match]:
        roots = [node for node in self._graph.nodes if self._is_root(node)]
        # Gates go first, or the second product of one might be taken alone.
        gates = [
            root for root in roots if root.target is aten.mm.default and "up" in match_from(root, ()).epilogue
        ]
        claimed: set[Node] = set()
        matches = []
        for root in gates + roots:
            if root not in claimed:
                matches.append(match_from(root, claimed))
                claimed.update(matches[-1].nodes)
        for node in self._graph.nodes:
            if node not in claimed and isinstance(node.target, torch._ops.OperatorBase):
                self._note_other(node)
        return matches

    def _is_root(self, node: Node) -> bool:
        return operators.is_candidate(node.target) and not _objection(node)

    def _note_other(self, node: Node) -> None:
        target = products.wrapped_by(node.target, node.args)
        if target is node.target and operators.is_candidate(target):
            self._leave(node, _objection(node))
        elif registered_as(target) or products.is_own_product(target):
            own = own_call(
                target, value(node.args) if target is node.target else (), value(dict(node.kwargs))
            )
            self._report.add(replace(own, module=_module_of(node), backward=self._backward))
        elif reason := products.reason_to_leave(target):
            self._leave(node, reason)
        elif name := products.decomposed_product(node):
            problem = operators.summary({"result": value(node)})
            reason = "PyTorch turns it into elementwise work"
            self._report.add(Left(_module_of(node), self._backward, name, problem, reason))
        else:
            self._report.others[products.name_of(target)] += 1

    def _take(self, match: Match) -> None:
        build = Builder(match.last)
        try:
            if match.root.target is aten.convolution_backward.default:
                results, taken = self._gradients(match.root, build)
            else:
                results, taken = self._fused(self._up_to_date(match), build)
        except Declined as decline:
            build.undo()
            if len(match.nodes) == 1 or match.root.target is aten.convolution.default:
                self._leave(match.root, str(decline))
                return
            for root in [node for node in match.nodes if operators.is_candidate(node.target)]:
                self._take(Match(root, {}, (root,)))  # a product may have a good kernel without its epilogue
            return
        self._report.taken += taken
        for node in match.rounded:
            node.meta["low_precision_pointwise_barrier"] = True
        for old, new in results.items():
            self._replaced[old] = self._layouts.replace(old, new, build)
        for node in reversed(dict.fromkeys([*match.nodes, *results])):
            if not node.users:  # one may still give its sizes
                self._graph.erase_node(node)

    def _up_to_date(self, match: Match) -> Match:
        """Some of its operands may have been replaced since it was found."""

        def current(argument: Any) -> Any:
            return map_arg(argument, lambda node: self._replaced.get(node, node))

        root = match.root
        return replace(
            match,
            named=operators.by_name(root.target, root.args, root.kwargs),
            by_channel=current(match.by_channel),
            epilogue=dict(current(match.epilogue)),
        )

    def _fused(self, match: Match, build: Builder) -> tuple[dict[Node, Node], list[Taken]]:
        name, arguments = call_for(match, build)
        node, taken = self._call(match.root, VARIANTS[name] if match.kept else name, arguments, build)
        results = {}
        if match.kept:
            node, *sums = (build(operator.getitem, node, place) for place in range(1 + len(match.kept)))
            for new, olds in zip(sums, match.kept, strict=True):
                for old in olds:
                    results[old] = (
                        build(aten.reshape.default, new, old.args[1]) if old.target in RESHAPES else new
                    )
        if name == products.SCALED_CONV:
            has_bias = "bias" in match.named or any(target in SHIFTS for target, _ in match.by_channel)
            taken = replace(taken, fused=("scale",) * match.scales + ("bias",) * has_bias + taken.fused)
        if not same(value(node).shape, value(match.last).shape):
            node = build(aten.reshape.default, node, match.last_reshape().args[1])
        return results | {match.last: node}, [taken]

    def _gradients(self, root: Node, build: Builder) -> tuple[dict[Node, Node], list[Taken]]:
        named = operators.by_name(root.target, root.args, root.kwargs)
        grad = named["grad_output"] = self._layouts.channels_last(named["grad_output"], build)
        calls = operators.convolution_gradients(named, build.shape_of)
        results, taken = {}, []
        for user in root.users:
            place: Any = user.args[1]
            if place in calls:
                results[user], one = self._call(root, *calls[place], build)
                taken.append(one)
            elif place == 2 and named["output_mask"][2]:
                results[user] = build(aten.sum.dim_IntList, grad, [0, *range(2, value(grad).dim())])
        return results, taken

    def _call(self, root: Node, name: str, arguments: Arguments, build: Builder) -> tuple[Node, Taken]:
        if _is_convolution(name) and "x" in arguments:
            arguments["x"] = self._layouts.channels_last(arguments["x"], build)
        taken = self._taken(root, name, arguments)
        entry = registered(name)
        node = build(entry.overload, *entry.signature.pack(arguments))
        node.meta["eager_input_vals"] = value(node.args), {}  # has Inductor keep to these strides
        return node, taken

    def _taken(self, node: Node, name: str, arguments: Arguments) -> Taken:
        values = value(arguments)
        if _precision_of(name, values) == "tf32" and "up_weight" in arguments:
            raise Declined("a gated layer can't use TF32, and its two products can")
        taken = _described(name, values)
        slow = {
            each.name
            for each in registered(name).operator.kernels()
            if each.baseline and each.device == "cuda"
        }
        if taken.kernel in slow:
            raise Declined(f"only {taken.kernel} would run it, which is simple rather than fast")
        return replace(taken, module=_module_of(node), backward=self._backward)

    def _leave(self, node: Node, reason: str) -> None:
        target = products.wrapped_by(node.target, node.args)
        problem = products.problem_of(node.target, value(node.args), value(dict(node.kwargs)))
        self._report.add(Left(_module_of(node), self._backward, products.name_of(target), problem, reason))


def own_call(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Taken | Left:
    """The report's entry for a call of one of Opsmith's operators that the model makes itself."""
    entry, problem = registered_as(target), products.problem_of(target, args, kwargs)
    if entry is None or entry.signature.prepared:  # its kernel depends on a pattern, which a graph lacks
        return Taken("", False, products.public_name(target.overloadpacket.__name__), (), None, problem)
    try:
        return _described(entry.name, entry.signature.unpack(args) | dict(kwargs))
    except Declined as decline:
        return Left("", False, products.name_of(target), problem, str(decline))


def _described(name: str, values: Arguments) -> Taken:
    entry, precision = registered(name), _precision_of(name, values)
    stated = {"precision": precision} if precision and "precision" in entry.signature.slots else {}
    try:
        with tuning(False):
            kernel = entry.operator.decide(**placeholders(entry, stated | values))["kernel"]
    except (TypeError, ValueError, core.Unsupported) as error:
        raise Declined(str(error)) from error
    fused = [part for part in ("bias", "activation", "up_weight", "residual") if part in values]
    names = {"activation": values.get("activation"), "up_weight": "gate"}
    parts = tuple(names.get(part) or part for part in fused)
    return Taken("", False, products.public_name(name), parts, kernel, operators.summary(values))


def _objection(node: Node) -> str:
    values = value(operators.by_name(node.target, node.args, node.kwargs))
    if any(is_tensor(each) and has_free_unbacked_symbols(value(each)) for each in node.all_input_nodes):
        return "its sizes depend on data"
    return operators.objection(node.target, values)


def _is_convolution(name: str) -> bool:
    return products.public_name(name).startswith("conv")


def _precision_of(name: str, values: Arguments) -> str | None:
    """PyTorch's setting, if one applies. The engine reads it for PyTorch's tensors, not for placeholders."""
    first = next(value for value in values.values() if isinstance(value, torch.Tensor))
    if not first.is_cuda or first.dtype != torch.float32:
        return None
    setting = torch._C._get_fp32_precision_getter("cuda", "conv" if _is_convolution(name) else "matmul")
    return "tf32" if setting == "tf32" else "highest"


def _module_of(node: Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next(reversed(stack.values()), [""])[0]
    # Dynamo gives the expression that reached it, such as L['self'].layers._modules['0'].
    return ".".join(part for part in re.findall(r"\w+", path)[2:] if part not in ("_modules", "getattr"))
