"""The specs of the sparse products, with what each is timed on."""

from collections.abc import Callable

import torch

from opsmith.spec import Case, Spec, sparse

from . import autograd, cases, draws, reference

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def timed(make: Callable[..., Case]) -> list[Case]:
    small = sparse("generated:nodes=2708:edges=10556:max_degree=168")
    large = sparse("generated:nodes=44906:edges=1271274:max_degree=721")
    return [
        *(make(width, A=A).only(device="cuda") for A in (small, large) for width in (32, 256)),
        make(32, A=small).only(device="cpu"),
    ]


spmm = Spec(
    reference.product,
    list(cases.product_cases()),
    FLOATS,
    backward=autograd.of_product,
    error_scale=reference.product_scale,
    from_sizes=lambda width, *, A: cases.product(width, A=A),
    peers={"torch": reference.fast_product},
    benchmarks=timed(cases.product),
    vendor_kernels=["cusparse"],
    draw=draws.product,
)
_spmm_transposed = Spec(
    reference.transposed_product,
    list(cases.transposed_cases()),
    FLOATS,
    backward=autograd.of_transposed_product,
    error_scale=reference.transposed_scale,
    benchmarks=spmm.benchmarks,
)
sddmm = Spec(
    reference.sampled,
    list(cases.sampled_cases()),
    FLOATS,
    backward=autograd.of_sampled,
    error_scale=reference.sampled_scale,
    from_sizes=lambda width, *, A: cases.sampled(width, A=A),
    peers={"torch": reference.fast_sampled},
    benchmarks=timed(cases.sampled),
    vendor_kernels=["cusparse"],
    draw=draws.sampled,
)
