import torch

from opsmith.spec import Case, SameAs, Spec, tensor

matrix = tensor(33, 65)

spec = Spec(
    reference=lambda gate, up: torch.nn.functional.silu(gate) * up,
    cases=[
        *(Case(gate=tensor(n), up=tensor(n)) for n in (0, 1, 255, 257, 100_003)),
        Case(gate=matrix.transposed(), up=matrix.sliced(2).offset(1)),
        Case(gate=tensor(5, 1, 65), up=matrix),
        Case(gate=matrix, up=tensor()),
        Case(gate=matrix, up=matrix, out=matrix.transposed()),
        Case(gate=matrix, up=matrix, out=SameAs("gate")),
    ],
    dtypes=[torch.float32, torch.float16, torch.bfloat16],
    benchmarks=[Case(gate=tensor(512, 14336), up=tensor(512, 14336))],
)
