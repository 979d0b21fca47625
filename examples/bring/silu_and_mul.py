"""The reference and the examples for silu_and_mul.cu, which the commands find by this file's name.

The extension fills `out`. The reference doesn't take that, so the checker allocates it.
"""

import torch


def reference(x):
    gate, up = x.unflatten(-1, (2, -1)).unbind(-2)
    return torch.nn.functional.silu(gate) * up


examples = [(torch.randn(33, 1000),), (torch.randn(2, 7, 512, dtype=torch.bfloat16),)]
