import torch
from torch import Tensor

from opsmith.spec import Case, ErrorScale, Spec, tensor


def reference(x: Tensor, weight: Tensor, row_scale: Tensor, column_scale: Tensor, skip: Tensor) -> Tensor:
    return (skip + row_scale[:, None] * column_scale * (x @ weight.T)).to(x.dtype)


def error_scale(**given: Tensor) -> ErrorScale:
    summed = reference(**{name: value.abs() for name, value in given.items()})
    branch = reference(**given) - given["skip"]
    return ErrorScale(summed, terms=given["x"].shape[1], stages=branch.abs())


def case(m: int, k: int, n: int) -> Case:
    scales = {"row_scale": tensor(m, dtype="float32"), "column_scale": tensor(n, dtype="float32")}
    return Case(x=tensor(m, k), weight=tensor(n, k), skip=tensor(m, n), **scales)


spec = Spec(
    reference,
    cases=[
        *(case(*sizes) for sizes in ((0, 64, 8), (1, 64, 8), (128, 64, 128), (257, 520, 136), (65, 33, 129))),
        case(2200, 72, 2056),  # more tiles than the GPU has SMs
        case(72, 64, 136).replace(x=tensor(72, 64).transposed(), weight=tensor(136, 64).transposed()),
        case(72, 64, 136).replace(skip=tensor(72, 136).offset(1), out=tensor(72, 136).transposed()),
    ],
    dtypes=[torch.bfloat16],
    error_scale=error_scale,
    from_sizes=case,
    benchmarks=[case(4096, 4096, 4096), case(8192, 768, 768)],
)
