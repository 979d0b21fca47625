import torch
from torch import Tensor

from opsmith.spec import Case, Spec, tensor


def reference(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    # Not torch.rms_norm: on a GPU, and only there, one infinity turns its whole row to NaN.
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> dict[str, Tensor]:
    grad, x = grad.float(), x.float()
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    normed, weighted = x * scale, grad * weight
    along_x = normed * (weighted * normed).mean(-1, keepdim=True)
    return {"x": (weighted - along_x) * scale, "weight": grad * normed}  # autograd sums that over the rows


def case(*shape: int) -> Case:
    return Case(x=tensor(*shape), weight=tensor(shape[-1]))


spec = Spec(
    reference,
    cases=[
        *(case(5, width) for width in (1, 31, 256, 1025, 8200)),
        case(2, 3, 64).replace(eps=0.5),
        case(3, 64).replace(x=tensor(3, 64).offset(1)),
        case(0, 64),
    ],
    dtypes=[torch.bfloat16, torch.float16, torch.float32],
    backward=backward,
    from_sizes=case,
    benchmarks=[case(16384, 4096).only(device="cuda"), case(16, 4096)],
)
