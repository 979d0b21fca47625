import torch

from opsmith.spec import Case, Spec, tensor

spec = Spec(
    reference=lambda x, y: torch.relu(x + y),
    cases=[Case(x=tensor(n), y=tensor(n).offset(1)) for n in (0, 1, 255, 257, 100_003)],
    dtypes=[torch.float32, torch.float16, torch.bfloat16],
    benchmarks=[Case(x=tensor(4096, 4096), y=tensor(4096, 4096))],
)
