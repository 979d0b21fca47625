import torch

from opsmith.spec import Case, ErrorScale, Spec, tensor


def case(m: int, k: int, n: int) -> Case:
    return Case(x=tensor(m, k), weight=tensor(n, k))


spec = Spec(
    reference=lambda x, weight: x @ weight.T,
    cases=[case(1, 8, 8), case(128, 64, 128), case(127, 72, 136), case(257, 1032, 200), case(0, 8, 8)],
    dtypes=[torch.bfloat16],
    error_scale=lambda x, weight: ErrorScale(x.abs() @ weight.abs().T, terms=x.shape[1]),
    from_sizes=case,
    benchmarks=[case(4096, 4096, 4096)],
)
