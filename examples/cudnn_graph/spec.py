import torch

from opsmith.spec import Case, ErrorScale, Spec, tensor


def case(batch: int, m: int, k: int, n: int) -> Case:
    return Case(a=tensor(batch, m, k), b=tensor(batch, k, n))


spec = Spec(
    reference=lambda a, b: torch.relu(a) @ b,
    cases=[case(1, 128, 64, 128), case(3, 127, 520, 136)],
    dtypes=[torch.bfloat16, torch.float16],
    error_scale=lambda a, b: ErrorScale(torch.relu(a) @ b.abs(), terms=a.shape[-1]),
    finite=["a"],  # cuDNN's ReLU needn't keep NaN
    from_sizes=case,
    benchmarks=[case(1, 4096, 4096, 4096)],
)
