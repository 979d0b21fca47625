"""The kernel that extended tuning generates for one weight's pattern."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.common.patterns import rows_of
from opsmith._runtime import files
from opsmith._runtime.paths import cache_folder
from opsmith.sparse._matrix import Matrix
from opsmith.spec import Variant

TEMPLATE = Path(__file__).with_name("extended") / "fixed_pattern.h"
FEATURES, RUN = 128, 32  # as the template has them
MOST_ENTRIES = 2**15  # the time to compile grows much faster than their number
MOST_SIDE = 2**14


def for_layer(x: Tensor, W: Matrix, **_others: Any) -> list[Variant]:
    if x.dtype == torch.float64 or not 0 < W.nnz <= MOST_ENTRIES or max(W.shape) > MOST_SIDE:
        return []
    return [fixed_pattern(W, x.device.type)]


def fixed_pattern(W: Matrix, device: str) -> Variant:
    blocks, fingerprint = -(-W.shape[0] // FEATURES), W._prepared.fingerprint
    text = "\n".join([TEMPLATE.read_text(encoding="utf-8"), *_sum_row_block(W, blocks), ""])
    name = hashlib.sha256(text.encode()).hexdigest()[:32] + (".cu" if device == "cuda" else ".cpp")
    if not (source := cache_folder() / "generated" / name).exists():
        files.write_text(source, text)
    defines = {"FINGERPRINT": f"{fingerprint}ull", "ROW_BLOCKS": blocks}
    return Variant(f"{device}.fixed_{fingerprint:016x}", source, defines)


def _sum_row_block(W: Matrix, blocks: int) -> Iterator[str]:
    rows, columns, indptr = rows_of(W).tolist(), W.indices.tolist(), W.indptr.tolist()
    yield "namespace { OPSMITH_HOST_DEVICE inline"
    yield "void sum_row_block(int block, const float* x, const float* w, float (&s)[kFeatures]) {"
    for block in range(blocks):
        yield f"  if (block == {block}) {{ ROW_BLOCK("
        entries = range(indptr[block * FEATURES], indptr[min((block + 1) * FEATURES, W.shape[0])])
        loaded = None
        for slot, entry in enumerate(sorted(entries, key=columns.__getitem__), entries.start):
            if columns[entry] != loaded:
                loaded = columns[entry]
                yield f"    COLUMN({loaded * RUN * 4})"
            values = f"VALUES({slot // 4 * 16}) " if slot % 4 == 0 or slot == entries.start else ""
            yield f"      {values}TERM({rows[entry] % FEATURES}, {slot % 4})"
        yield "  ) }"
    yield "}}"
