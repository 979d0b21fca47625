"""One training step on the kernels of own_kernels.cpp. It is a process of its own, since they stay loaded."""

import copy
import warnings
from pathlib import Path

import torch
from torch import nn

import opsmith

opsmith.load(Path(__file__).with_name("own_kernels.cpp"))
torch.manual_seed(0)
layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1), nn.Flatten(), nn.Linear(144, 24)
original, x = nn.Sequential(*layers), torch.randn(8, 3, 8, 8)


def step(model, forward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    loss = forward(x).square().mean()
    return lambda: (loss.backward(), optimizer.step())


expected = copy.deepcopy(original)
step(expected, expected)()
for backend in (None, "opsmith", "inductor"):
    model = copy.deepcopy(original)
    with warnings.catch_warnings(record=True) as caught, opsmith.use(kernel="mine") as usage:
        warnings.simplefilter("always", RuntimeWarning)
        finish = step(model, torch.compile(model, backend=backend) if backend else model)
    finish()  # after the block
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert usage.taken == {"conv": 1, "matmul": 3}, (backend, usage)
    assert {(decline.operator, decline.reason) for decline in usage.declined} == {
        ("conv", "mine.conv: it doesn't pad"),
        ("conv_grad_input", "it doesn't serve conv_grad_input"),
        ("conv_grad_weight", "it doesn't serve conv_grad_weight"),
    }, (backend, usage)
    assert any("it doesn't pad" in str(warning.message) for warning in caught)
    assert torch._C._len_torch_dispatch_stack() == 0
    assert not opsmith._core.is_traced()
