"""The specs of softmax and attention over a sparse matrix, with what each is timed on."""

import torch

from opsmith.spec import Case, Spec, sparse

from . import autograd, cases, draws, reference

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
LONG = sparse("generated:window:length=2048:reach=256")


def may_spread_values(kernel: str, case: Case) -> bool:
    """A kernel that multiplies whole tiles may pass a masked-out NaN in `v` on, as dense attention does."""
    return kernel not in ("cpu", "cuda.direct") and not case.given["v"]._values


sparse_softmax = Spec(
    reference.softmax,
    list(cases.softmax_cases()),
    FLOATS,
    backward=autograd.of_softmax,
    error_scale=reference.softmax_scale,
    benchmarks=[Case(A=LONG).only(device="cuda"), Case(A=cases.WINDOW).only(device="cpu")],
    draw=draws.SOFTMAX,
)
sparse_attention = Spec(
    reference.attention,
    list(cases.attention_cases()),
    FLOATS,
    backward=autograd.of_attention,
    error_scale=reference.attention_scale,
    needs_finite=may_spread_values,
    from_sizes=lambda batch, heads, dim, *, mask: cases.attention(batch, heads, dim, mask=mask),
    peers={"torch": reference.fused, "flex_attention": reference.flex},
    benchmarks=[
        *(cases.attention(4, 16, dim, mask=LONG).only(*FLOATS[:2], device="cuda") for dim in (64, 128)),
        cases.attention(1, 2, 32, mask=cases.WINDOW).only(torch.float32, device="cpu"),
    ],
    draw=draws.ATTENTION,
)
