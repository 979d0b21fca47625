"""Random expressions against their meaning in dense PyTorch. OPSMITH_FUZZ_RUNS says how many.

Each index has an axis of its own, so that all terms broadcast. A term is its values, with zeros where it has
no entry, and a mask of its entries.
"""

import os
from dataclasses import dataclass
from random import Random

import pytest
import torch
from torch.nn import functional as F

import opsmith as ops
from opsmith._ops.expression import reference

AXES = "ijlkh"
SPARSE = {"A": 2, "B": 2, "T": 3}
FUNCTIONS = {
    "exp({} / 4)": lambda x: (x / 4).exp(),
    "sigmoid({})": torch.sigmoid,
    "log(1 + abs({}))": lambda x: (1 + x.abs()).log(),
    "sqrt(2 + abs({}))": lambda x: (2 + x.abs()).sqrt(),
}
KEEPING_ZEROS = {
    "relu({})": torch.relu,
    "abs({})": torch.abs,
    "leaky_relu({}, 0.2)": lambda x: F.leaky_relu(x, 0.2),
    "(-{})": torch.neg,
}
EVERYWHERE = torch.ones([1] * len(AXES), dtype=torch.bool)


def spread(x, indices):
    order = sorted(range(len(indices)), key=lambda place: AXES.index(indices[place]))
    return x.permute(order)[tuple(slice(None) if axis in indices else None for axis in AXES)]


@dataclass
class Term:
    text: str
    values: torch.Tensor
    mask: torch.Tensor
    free: set


class Drawn:
    """`dense` has the operands, `masks` the sparse ones' entries, and `expected` the result."""

    def __init__(self, seed, nodes=6):
        self.chance = Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.sizes = dict.fromkeys("ijl", nodes) | {
            "k": self.chance.choice((1, 4, 5, 24)),
            "h": self.chance.choice((2, 3)),
        }
        self.dense, self.masks, self.results, self.statements = {}, {}, {}, []
        for name in ["S", "Y"][self.chance.random() < 0.7 :]:
            self.statement(name)
        self.text = "; ".join(self.statements)
        self.expected = self.results["Y"][1]

    def statement(self, name):
        self.on, self.on_indices = EVERYWHERE, ""
        on = self.chance.choice("AAB") if self.chance.random() < 0.25 else ""
        if on:
            self.on_indices = "".join(self.chance.sample("ijl", 2))
            self.on = spread(self.operand(on, "ij")[1], self.on_indices)
        term = self.combined(
            self.chance.choice("**+"), self.term(2), self.use("S") if self.results else self.term(1)
        )
        free = sorted(term.free - set(self.on_indices))
        kept = self.chance.sample(free, self.chance.randint(0, min(len(free), 3 - len(self.on_indices))))
        indices = self.on_indices + "".join(
            sorted(kept, key=AXES.index) if self.chance.random() < 0.7 else kept
        )
        values = self.whole(term)
        for index in term.free - set(indices):
            values = values.sum(AXES.index(index), keepdim=True)
        shape = [self.sizes[axis] if axis in indices else 1 for axis in AXES]
        present = [axis for axis in AXES if axis in indices]
        values = values.where(self.on, 0).expand(shape).reshape([self.sizes[axis] for axis in present])
        self.results[name] = indices, values.permute([present.index(index) for index in indices])
        self.statements.append(f"{name}[{','.join(indices)}] = {term.text}" + f" on {on}" * bool(on))

    def use(self, name):
        own, values = self.results[name]
        renamed = dict(zip("ijl", self.chance.sample("ijl", 3), strict=True))
        indices = "".join(renamed.get(index, index) for index in own)
        return Term(f"{name}[{','.join(indices)}]", spread(values, indices), EVERYWHERE, set(indices))

    def whole(self, term):
        return term.values.expand([self.sizes[axis] if axis in term.free else -1 for axis in AXES])

    def operand(self, name, indices):
        if name not in self.dense:
            values = torch.randn(
                [self.sizes[index] for index in indices], dtype=torch.float64, generator=self.generator
            )
            if name in SPARSE:
                self.masks[name] = torch.rand(values.shape, generator=self.generator) < 0.35
                self.masks[name][self.chance.randrange(len(values))] = False
            self.dense[name] = values.requires_grad_()
        return self.dense[name], self.masks.get(name)

    def access(self):
        chance = self.chance
        if chance.random() < 0.45:
            name = chance.choice("AAAABT")
            indices = (
                "ijl"[: SPARSE[name]]
                if chance.random() < 0.6
                else "".join(chance.sample("ijl", SPARSE[name]))
            )
        else:
            name, pattern = chance.choice(
                [("X", "nk"), ("X", "nk"), ("V", "nhk"), ("u", "n"), ("W", "kh"), ("D", "nm")]
            )
            row, column = chance.sample("ijl" if chance.random() < 0.3 else "ij", 2)
            indices = pattern.replace("n", row).replace("m", column)
        values, mask = self.operand(name, indices)
        mask = EVERYWHERE if mask is None else spread(mask, indices)
        return Term(
            f"{name}[{','.join(indices)}]", spread(values, indices).where(mask, 0), mask, set(indices)
        )

    def combined(self, symbol, a, b):
        if symbol == "/":
            divisor = 1 + b.values.abs()
            return Term(f"({a.text} / (1 + abs({b.text})))", a.values / divisor, a.mask, a.free | b.free)
        values = {"*": torch.mul, "+": torch.add, "-": torch.sub}[symbol](a.values, b.values)
        mask = a.mask & b.mask if symbol == "*" else a.mask | b.mask
        return Term(f"({a.text} {symbol} {b.text})", values, mask, a.free | b.free)

    def term(self, depth, reduces=True):
        kind = self.chance.random()
        if depth == 0 or kind < 0.1:
            return self.access()
        if kind < 0.55:
            return self.combined(
                self.chance.choice("*****++-/"), self.term(depth - 1, reduces), self.term(depth - 1, reduces)
            )
        if kind < 0.7 or not reduces:
            inner, (form, function) = (
                self.term(depth - 1, reduces),
                self.chance.choice([*(FUNCTIONS | KEEPING_ZEROS).items()]),
            )
            return Term(
                form.format(inner.text),
                function(inner.values),
                inner.mask if form in KEEPING_ZEROS else EVERYWHERE,
                inner.free,
            )
        return self.reduction(self.chance.choice(("sum", "max", "min", "mean", "softmax", "softmax")), depth)

    def reduction(self, kind, depth):
        """Only a sum has another inside it, as the others would need that one's entries."""
        inner = self.term(depth - (kind == "sum"), reduces=kind == "sum")
        if not inner.free:
            return inner
        index = self.chance.choice(sorted(inner.free))
        axis, text, free = AXES.index(index), f"{kind}({index}, {inner.text})", inner.free
        mask = inner.mask
        if index in self.on_indices:
            mask, free = mask & self.on, free | set(self.on_indices)
        values, mask = torch.broadcast_tensors(self.whole(inner), mask)
        is_any = mask.any(axis, keepdim=True)
        if kind == "softmax":
            return Term(
                text, values.where(mask | ~is_any, -torch.inf).softmax(axis).where(mask, 0), mask, free
            )
        if kind in ("sum", "mean"):
            count = mask.sum(axis, keepdim=True).clamp(min=1) if kind == "mean" else 1
            return Term(
                text, values.where(mask, 0).sum(axis, keepdim=True) / count, EVERYWHERE, free - {index}
            )
        sign = 1 if kind == "max" else -1
        largest = (sign * values).where(mask, -torch.inf).amax(axis, keepdim=True)
        return Term(text, sign * largest.where(is_any, 0), EVERYWHERE, free - {index})


FORMATS = (None, None, "csr:sorted=0", "ell:width=2", "hyb:partitions=2,widest=2", "bsr:block=2")
SCHEDULES = (
    None,
    {"prefetch": 1},
    {"piece": 2, "unroll": 2},
    {"vector": 1, "splits": 4},
    {"lanes": 2, "together": 3},
)


def operands_of(drawn, device):
    """Their gradients reach `drawn.dense`."""
    operands = {name: x.to(device) for name, x in drawn.dense.items()}
    for name, mask in drawn.masks.items():
        places = mask.nonzero().T.to(device)
        values = operands[name][tuple(places)]
        if mask.dim() == 2:
            operands[name] = ops.sparse.coo(*places, values, mask.shape)
        else:
            operands[name] = torch.sparse_coo_tensor(places, values, mask.shape, check_invariants=True)
    return operands


@pytest.mark.parametrize("seed", range(int(os.environ.get("OPSMITH_FUZZ_RUNS", "16"))))
def test_results_and_gradients(device, seed):
    drawn = Drawn(seed)
    formats = None if "T" in drawn.masks and seed % 6 == 5 else FORMATS[seed % 6]
    function = ops.sparse.compile(drawn.text, formats, SCHEDULES[seed % 5])
    operands = operands_of(drawn, device)
    result = function(**operands)
    ours = result.to_dense().cpu()
    torch.testing.assert_close(ours, drawn.expected, msg=lambda text: f"{drawn.text}\n{text}")

    variant, arguments = function._bind(operands)
    values = (
        result.values
        if isinstance(result, ops.sparse.Matrix)
        else result.values()
        if result.is_sparse
        else result
    )
    torch.testing.assert_close(
        reference.evaluate(variant, **arguments), values, msg=lambda text: f"{drawn.text}\n{text}"
    )

    weights, inputs = (
        torch.randn(ours.shape, dtype=ours.dtype, generator=drawn.generator),
        list(drawn.dense.values()),
    )
    found, wanted = (
        torch.autograd.grad(each, inputs, weights, materialize_grads=True) for each in (ours, drawn.expected)
    )
    torch.testing.assert_close(found, wanted, msg=lambda text: f"{drawn.text}\n{list(drawn.dense)}\n{text}")
