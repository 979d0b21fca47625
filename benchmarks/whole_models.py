"""What the benchmarks of whole models share."""

import json
import statistics
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from side_by_side import Preparation, measure_all
from torch import Tensor, nn

from opsmith._harness.bench.timers import wall_seconds

BACKENDS = ("eager", "inductor", "opsmith")

# Runs in float32 are the truth. Each case's process imports this.
torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]


def start(parser: ArgumentParser, usage: str, models: Collection[str]) -> tuple[Namespace, str, str]:
    """Reads the command line, with the common options. It also gives the device and its name."""
    parser.description, parser.formatter_class = usage, RawDescriptionHelpFormatter
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(models))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.models) - set(models):
        parser.error(f"{min(unknown)} is not one of {', '.join(models)}")
    if torch.cuda.is_available():
        return options, "cuda", torch.cuda.get_device_name()
    if not options.small:
        parser.error("there is no GPU, so only --small can run")
    return options, "cpu", "the CPU kernels"


def print_table(
    headings: Sequence[str],
    cases: Sequence[Preparation[Any]],
    file: Path | None,
    conclude: Callable[[list[Any]], None] = lambda _: None,
    **facts: Any,
) -> list[Any]:
    """Prints each case's row as it is measured, and keeps the record in `file` up to date.

    `conclude` gets the rows that were measured, even if other cases failed.
    """
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    rows = []
    try:
        for row in measure_all(cases):
            rows.append(row)
            print(f"| {' | '.join(row.cells())} |", flush=True)
            if file:
                record = {"version": 1, **facts, "torch": torch.__version__, "rows": list(map(asdict, rows))}
                file.write_text(json.dumps(record, indent=1))
    finally:
        conclude(rows)
    return rows


def image_model(name: str, small: bool, **options: Any) -> tuple[nn.Module, Tensor]:
    import torchvision

    model = torchvision.models.get_model(name, **options)
    for parameter_name, parameter in model.named_parameters():
        # These start at or near zero, which would hide the errors of all that comes before them.
        if parameter_name.endswith(("layer_scale", "head.weight")):
            nn.init.normal_(parameter, std=0.1)
    size = options.get("image_size", 32 if small else 224)
    images = torch.randn(2 if small else 128, 3, size, size)
    return model.to(memory_format=torch.channels_last), images.to(memory_format=torch.channels_last)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts a model's input, unless it holds tokens."""
    return x.to(dtype) if x.is_floating_point() else x


def compare_backends(
    model: nn.Module, call: Callable[[Any], Tensor], error_of: Callable[[Tensor], Tensor]
) -> tuple[dict[str, float], dict[str, Tensor]]:
    """Returns each backend's milliseconds and error on the GPU. `call` takes a version of the model."""
    versions = {name: model if name == "eager" else torch.compile(model, backend=name) for name in BACKENDS}
    steps = {name: partial(call, version) for name, version in versions.items()}
    errors = {name: error_of(step()) for name, step in steps.items()}
    return median_milliseconds(steps, 15, "cuda"), errors


def median_milliseconds(
    steps: Mapping[str, Callable[[], object]], rounds: int, device: str
) -> dict[str, float]:
    calls = 3

    def repeat(step: Callable[[], object]) -> None:
        for _ in range(calls):
            step()

    for step in steps.values():
        step()
    samples = wall_seconds([partial(repeat, step) for step in steps.values()], rounds, device)
    return {name: statistics.median(each) / calls * 1e3 for name, each in zip(steps, samples, strict=True)}
