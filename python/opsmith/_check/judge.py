"""Judging one run: its outputs' form, the memory around them, then their values."""

from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from opsmith._check.data import Data
from opsmith._check.expected import Expected, widened
from opsmith._check.locate import HUGE
from opsmith._check.memory import Memory
from opsmith._check.result import Kind
from opsmith._check.subjects import Variant
from opsmith._check.workbench import Workbench, as_list
from opsmith._frameworks import dtype_name


@dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str
    data: Data = "normal"
    output: int = 0
    #: The errors of that output over their bounds, if its values are what is wrong.
    ratio: torch.Tensor | None = None


@dataclass
class Run:
    outputs: list[torch.Tensor] = field(default_factory=list)
    finding: Finding | None = None
    ratio: torch.Tensor | None = None  #: of the first output
    over_bound: float = 0.0
    over_torch: float | None = None


def judge(bench: Workbench, variant: Variant, data: Data, results: Any, memory: Memory) -> Run:
    outputs, expected = as_list(results), bench.sample(data).expected
    if finding := _form(outputs, expected):
        return Run(finding=finding)
    outputs = [output.detach().resolve_conj().resolve_neg() for output in outputs]
    for name, output in zip(bench.outputs, outputs, strict=False):
        given = bench.arguments.get(name)
        if given is not None and given.numel() and given.data_ptr() != output.data_ptr():
            return Run(finding=Finding("unwritten-output", f"it returned a tensor other than {name}", data))

    # Everything is queued before anything is read, so that a GPU is waited for once.
    watched = [(buffer, name not in bench.written) for name, buffer in bench.buffers.items()]
    watched += [(buffer, False) for buffer in memory.in_use]
    touched = [buffer.changes(elements_too=read_only).any() for buffer, read_only in watched]
    measured = {i: expected[i].measure(got) for i, got in enumerate(outputs) if got.numel()}
    figures = [figure for ratio, rms in measured.values() for figure in (ratio.max(), rms)]
    values = torch.stack(touched + figures).tolist() if touched + figures else []

    run = Run(outputs, ratio=measured[0][0] if 0 in measured else None)
    for (buffer, _), was_touched in zip(watched, values, strict=False):
        if was_touched and not run.finding:
            if buffer in memory.in_use and any(x.data_ptr() == buffer.tensor.data_ptr() for x in outputs):
                buffer.name = "its output"
            if stray := buffer.describe_stray_write():
                run.finding = Finding("out-of-bounds-write", stray, data)
            else:
                run.finding = Finding("input-changed", f"it changed its input {buffer.name}", data)

    split = variant.tensor_cores and bench.dtype == torch.float32 and bench.precision == "highest"
    worsts, errors = values[len(touched) :: 2], values[len(touched) + 1 :: 2]
    for (index, (ratio, _)), worst, rms in zip(measured.items(), worsts, errors, strict=True):
        run.over_bound = max(run.over_bound, min(worst, HUGE))
        if worst > 1 and not run.finding:
            kind, message = _wrong_values(outputs[index], expected[index], ratio, data)
            run.finding = Finding(kind, message, data, index, ratio)
        if (overall := expected[index].overall) and rms < HUGE * overall.of_torch:
            times = rms / overall.of_torch
            if bench.precision == "highest":
                run.over_torch = max(run.over_torch or 0, times)
            if rms > (limit := overall.limit_if_split if split else overall.limit) and not run.finding:
                allowed = f"and may be {limit / overall.of_torch:.3g} times"
                message = f"on {data} data its overall error is {times:.3g} times PyTorch's, {allowed}"
                run.finding = Finding("low-precision", message, data)
    return run


def _form(outputs: list[Any], expected: list[Expected]) -> Finding | None:
    if len(outputs) != len(expected):
        return Finding("wrong-shape", f"it returned {len(outputs)} outputs, and should {len(expected)}")
    for got, wanted in zip(outputs, expected, strict=True):
        if not isinstance(got, torch.Tensor):
            return Finding("wrong-dtype", f"it returned {type(got).__name__}, which is not a PyTorch tensor")
        if got.shape != wanted.truth.shape:
            shapes = f"{list(got.shape)}, and should be {list(wanted.truth.shape)}"
            return Finding("wrong-shape", f"the output's shape is {shapes}")
        if got.dtype != wanted.dtype:
            dtypes = f"{dtype_name(got.dtype)}, and should be {dtype_name(wanted.dtype)}"
            return Finding("wrong-dtype", f"the output's dtype is {dtypes}")
        if got.device != wanted.truth.device:
            return Finding("wrong-dtype", f"the output is on {got.device}, not on {wanted.truth.device}")
    return None


def _wrong_values(got: torch.Tensor, expected: Expected, ratio: torch.Tensor, data: Data) -> tuple[Kind, str]:
    index = tuple(int(place) for place in numpy.unravel_index(int(ratio.argmax()), ratio.shape))
    value, truth = widened(got)[index], expected.truth[index]
    message = f"on {data} data, element {list(index)} is {value.item():.9g}, and should be {truth.item():.9g}"
    if expected.bound is None:
        return "wrong-values", message
    if not (value.isfinite() and truth.isfinite()):
        return "special-values" if data == "special" else "wrong-values", message
    if expected.exact and expected.bound[index] < 1e-200:
        return "inexact", message + " exactly"
    message += f" within {expected.bound[index].item():.2g}"
    # Small errors nearly everywhere come from the arithmetic, where a slip of logic gives large ones.
    error, size = (widened(got) - expected.truth).abs().nan_to_num(), expected.truth.abs().nan_to_num(0, 0, 0)
    widespread = (error > 0).sum() > 0.5 * error.numel() and (ratio > 0.25).sum() > 0.2 * error.numel()
    slight = error.max() < size.max() / 32
    return "low-precision" if widespread and slight else "wrong-values", message
