import torch

from opsmith.spec import Case, ErrorScale, Spec, tensor


def case(batch: int, m: int, n: int, k: int) -> Case:
    return Case(a=tensor(batch, m, k), b=tensor(batch, k, n))


spec = Spec(
    reference=lambda a, b: torch.bmm(a, b),
    cases=[
        *(case(batch, 4, 4, 4) for batch in (0, 1, 1001)),
        case(5, 32, 1, 31),
        case(5, 2, 2, 0),
        Case(a=tensor(37, 3, 5).transposed(), b=tensor(37, 5, 2).broadcast(0).offset(1)),
        case(37, 3, 2, 5).replace(out=tensor(37, 3, 2).transposed()),
    ],
    dtypes=[torch.float32, torch.float16, torch.bfloat16],
    error_scale=lambda a, b: ErrorScale(a.abs() @ b.abs(), terms=a.shape[-1]),
    from_sizes=case,
    benchmarks=[case(1_000_000, 4, 4, 4).only(device="cuda")],
)
