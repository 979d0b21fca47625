"""The specs of the matmul family, with what each is timed on."""

from collections.abc import Callable
from typing import Any

import torch

from opsmith.spec import Case, Spec, tensor

from . import cases, reference
from .cases import dense, gated, plain, scale, scaled
from .reference import ACTIVATIONS, COMPLEX, FLOATS, FP8, HALVES, INTEGERS


def timed(make: Callable[[int, int, int], Case], *dtypes: torch.dtype) -> list[Case]:
    on_gpu = ((4096, 4096, 4096), (1024, 1024, 1024), (16, 4096, 6144))
    on_cpu = ((128, 128, 128), (4, 512, 256))
    return [
        *(make(*sizes).only(*dtypes or HALVES, device="cuda") for sizes in on_gpu),
        *(make(*sizes).only(*dtypes or (torch.float32,), device="cpu") for sizes in on_cpu),
    ]


def product_workload(entry: dict[str, Any], fp8: bool = False) -> list[Case]:
    dtype = entry.get("dtype", "bfloat16")
    if "a" not in entry or "b" not in entry or str(dtype).startswith("float8") != fp8:
        return []
    a, b = tensor(*entry["a"]), tensor(*entry["b"])
    case = Case(a=a.transposed() if entry.get("ta") else a, b=b.transposed() if entry.get("tb") else b)
    return [(case.replace(scale_a=scale(), scale_b=scale()) if fp8 else case).only(dtype)]


def fused_workload(entry: dict[str, Any], gate: bool = False) -> list[Case]:
    if "epilogue" not in entry or (entry["epilogue"] == "swiglu") != gate:
        return []
    m, k, n = entry["m"], entry["k"], entry["n"]
    known = {
        "swiglu": gated(m, k, n),
        "bias": dense(m, k, n, bias=tensor(n)),
        "bias_residual": dense(m, k, n, bias=tensor(n), residual=tensor(m, n)),
        **{f"bias_{name}": dense(m, k, n, bias=tensor(n), activation=name) for name in ACTIVATIONS if name},
    }
    if entry["epilogue"] not in known:
        raise ValueError(f"epilogue is {entry['epilogue']!r}, which is not one of {', '.join(known)}")
    return [known[entry["epilogue"]].only(entry.get("dtype", "bfloat16"))]


matmul = Spec(
    reference.product,
    [*cases.size_cases(), *cases.layout_cases(), *cases.precision_cases()],
    FLOATS + COMPLEX + INTEGERS,
    error_scale=reference.product_scale,
    from_sizes=lambda m, k, n: plain(m, k, n, "nn"),
    peers={"torch": reference.fast_product},
    benchmarks=[
        *timed(plain),
        Case(a=tensor(4, 10, 128, 32), b=tensor(32, 128)).only(*HALVES, device="cuda"),
    ],
    from_workload=product_workload,
)
addmm = Spec(
    reference.add_product,
    list(cases.addmm_cases()),
    FLOATS + COMPLEX + INTEGERS,
    error_scale=reference.add_product_scale,
    from_sizes=lambda m, k, n: plain(m, k, n, "nn", c=tensor(m, n)),
    benchmarks=timed(lambda m, k, n: plain(m, k, n, c=tensor(m, n))),
)
linear = Spec(
    reference.layer,
    list(cases.linear_cases()),
    (*FLOATS, torch.complex64, torch.int8),
    error_scale=reference.layer_scale,
    from_sizes=lambda m, k, n: dense(m, k, n),
    benchmarks=timed(lambda m, k, n: dense(m, k, n, bias=tensor(n), activation="gelu")),
    from_workload=fused_workload,
)
gated_linear = Spec(
    reference.gated_layer,
    list(cases.gated_cases()),
    FLOATS,
    error_scale=reference.gated_scale,
    from_sizes=lambda m, k, n: gated(m, k, n),
    benchmarks=timed(gated),
    from_workload=lambda entry: fused_workload(entry, gate=True),
)
scaled_matmul = Spec(
    reference.scaled_product,
    list(cases.scaled_cases()),
    (*FP8, torch.int8),
    error_scale=reference.scaled_scale,
    finite=("scale_a", "scale_b"),
    from_sizes=lambda m, k, n: scaled(m, k, n),
    peers={"torch": reference.fast_scaled_product},
    benchmarks=timed(scaled, torch.float8_e4m3fn),
    from_workload=lambda entry: product_workload(entry, fp8=True),
)
