"""The kernel that extended tuning generates for one weight's pattern."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opsmith import _files
from opsmith._paths import cache_folder
from opsmith._patterns import rows_of
from opsmith.sparse import Matrix
from opsmith.spec import Variant

TEMPLATE = Path(__file__).with_name("extended") / "fixed_pattern.h"
UNITS = 128  # the weight's rows in a band: a register each
MOST_ENTRIES = 2**17  # each is an instruction to compile
MOST_BANDS = 128


def for_layer(x: Tensor, W: Matrix, **_others: Any) -> list[Variant]:
    bands = -(-W.shape[0] // UNITS)
    if x.dtype == torch.float64 or not 0 < W.nnz <= MOST_ENTRIES or bands > MOST_BANDS:
        return []
    return [fixed_pattern(W, x.device.type)]


def fixed_pattern(W: Matrix, device: str) -> Variant:
    bands, fingerprint = -(-W.shape[0] // UNITS), W._prepared.fingerprint
    text = "\n".join([TEMPLATE.read_text(encoding="utf-8"), "namespace {", *_bands(W, bands), "}", ""])
    name = hashlib.sha256(text.encode()).hexdigest()[:32] + (".cu" if device == "cuda" else ".cpp")
    if not (source := cache_folder() / "generated" / name).exists():
        _files.write_text(source, text)
    defines = {"FINGERPRINT": f"{fingerprint}ull", "UNITS": UNITS, "BANDS": bands}
    return Variant(f"{device}.fixed_{fingerprint:016x}", source, defines)


def _bands(W: Matrix, bands: int) -> Iterator[str]:
    rows, columns, indptr = rows_of(W).tolist(), W.indices.tolist(), W.indptr.tolist()
    slots = itertools.count()
    for band in range(bands):
        yield f"template <> OPSMITH_HOST_DEVICE inline void sum_band<{band}>("
        yield "    const float* __restrict__ x, const Four* __restrict__ w, float (&s)[UNITS]) {"
        entries = range(indptr[band * UNITS], indptr[min((band + 1) * UNITS, W.shape[0])])
        for column, sharers in itertools.groupby(
            sorted(entries, key=columns.__getitem__), columns.__getitem__
        ):
            terms = (
                f"s[{rows[entry] % UNITS}] += w[{slot // 4}].at[{slot % 4}] * v;"
                for entry, slot in zip(sharers, slots, strict=False)
            )
            yield f"  {{ const float v = x[{column}ll * kRun]; {' '.join(terms)} }}"
        yield "}"
