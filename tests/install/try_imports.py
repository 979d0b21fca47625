"""Uses an installed Opsmith after importing modules in the order given. Usage: try_imports.py MODULE..."""

import importlib
import importlib.util
import sys
import warnings
from pathlib import Path

import numpy as np


def try_numpy() -> None:
    import opsmith

    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_array_equal(opsmith.matmul(a, a.T), a @ a.T)


def try_torch() -> None:
    import torch

    import opsmith

    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer, x = torch.nn.Linear(8, 4, device=device), torch.randn(3, 8, device=device, requires_grad=True)
    wanted, found = layer(x), opsmith.linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), x), torch.autograd.grad(wanted.sum(), x))
    torch.testing.assert_close(torch.compile(layer, backend="opsmith")(x), wanted)


warnings.filterwarnings("error", "Opsmith")  # as when its operators can't be registered with this PyTorch
for name in sys.argv[1:]:
    importlib.import_module(name)
try_numpy()
if importlib.util.find_spec("torch"):
    try_torch()
mapped = Path("/proc/self/maps").read_text().splitlines()
runtimes = {line[line.index("/") :] for line in mapped if "libcudart.so" in line}
assert len(runtimes) == 1, f"the process has several CUDA runtimes: {runtimes}"
print(f"import {', '.join(sys.argv[1:])}: works")
