"""An activation is recognised in its usual spellings, and nothing else is taken for one."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from opsmith._torch.activations import activation_after


def recognised(function, dtype):
    entry, *nodes, _ = make_fx(function)(torch.ones(2, dtype=dtype)).graph.nodes
    found = activation_after(entry, lambda _: False, lambda node: list(node.users))
    return found[0] if found and found[1] == nodes else None


SPELLINGS = [
    ("sigmoid", lambda x: 1 / (1 + torch.exp(-x))),
    ("sigmoid", lambda x: (torch.tanh(x / 2) + 1) / 2),
    ("silu", lambda x: x / (torch.exp(-x) + 1)),
    ("silu", lambda x: torch.sigmoid(1.0 * x) * x),
    ("gelu", F.gelu),
    ("gelu", lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
    ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    ("gelu_tanh", lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))),
    ("gelu_tanh", lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * torch.add(x, x**3, alpha=0.044715))),
]
LOOK_ALIKES = [
    lambda x: 1 / (1 + torch.exp(-x) + 1e-12),
    lambda x: 0.99999995 / (1 + torch.exp(-x)),
    lambda x: (x + 1e-20) * torch.sigmoid(x),
    lambda x: torch.sigmoid(x + 1e-30 * x**3),
    lambda x: torch.sigmoid((x + 1e-3) - 1e-3),
    lambda x: torch.sigmoid(x + 0 * torch.exp(x)),
    lambda x: torch.exp(x) / (1 + torch.exp(x)),
    lambda x: torch.sigmoid(x / 0),
    lambda x: torch.sigmoid(x * 1j),
    lambda x: x * torch.sigmoid(1.702 * x),
    lambda x: x * 0.5 * (1 + torch.erf(x / 1.41421)),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_only_the_activation_itself_is_recognised(dtype):
    assert [recognised(function, dtype) for _, function in SPELLINGS] == [name for name, _ in SPELLINGS]
    assert [recognised(function, dtype) for function in LOOK_ALIKES] == [None] * len(LOOK_ALIKES)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gelu_tanh", lambda x: x * 0.5 * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))),
        ("sigmoid", lambda x: 1 / (1.000000001 + torch.exp(-x))),
    ],
)
def test_constants_are_compared_as_the_dtype_holds_them(name, function):
    found = [recognised(function, dtype) for dtype in (torch.bfloat16, torch.float32, torch.float64)]
    assert found == [name, name, None]
