import torch
from torch import Tensor

from opsmith.spec import Case, ErrorScale, Spec, tensor


def error_scale(x: Tensor, weight: Tensor, bias: Tensor) -> ErrorScale:
    return ErrorScale(x.abs() @ weight.abs().T + bias.abs(), terms=x.shape[1], stages=(x @ weight.T).abs())


def case(m: int, k: int, n: int) -> Case:
    return Case(x=tensor(m, k), weight=tensor(n, k), bias=tensor(n))


spec = Spec(
    reference=lambda x, weight, bias: torch.relu(torch.addmm(bias, x, weight.T)),
    cases=[case(128, 64, 128), case(127, 520, 136)],
    dtypes=[torch.bfloat16, torch.float16],
    error_scale=error_scale,
    finite=["x", "weight", "bias"],  # cuDNN's ReLU needn't keep NaN
    from_sizes=case,
    benchmarks=[case(4096, 4096, 4096)],
)
