"""Writes the figures of docs/performance.md, the README and its chart, from benchmarks/results/.

In a page, it replaces the lines between `<!-- generated: NAME -->` and `<!-- end -->`. The rest is by hand.
"""

import json
import re
import textwrap
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import speed_chart
from speed_records import RESULTS, ROOT, Group, newest_groups

from opsmith._harness.bench.results import Race

Groups = dict[str, Group]

BLOCK = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
LIBRARIES = {
    "torch": "PyTorch",
    "runtime": "CUDA",
    "cublas": "cuBLAS",
    "cudnn": "cuDNN",
    "cusparse": "cuSPARSE",
}
MODELS = {
    "resnet50": "ResNet-50, 128 images",
    "convnext_t": "ConvNeXt-T, 128 images",
    "vit_b16": "ViT-B/16, 128 images",
    "gpt2": "GPT-2, 16 × 1,024 tokens",
    "llama_block": "Llama-3-8B block, 2 × 2,048 tokens",
    "bert": "BERT-base, 32 × 512 tokens",
    "mobilenet": "MobileNetV2, 128 images",
    "hubert": "HuBERT-base, 32 × 5 s",
}


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    return "\n".join([head, "|---" * len(headings) + "|", *body])


def paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def times(ratio: float) -> str:
    return f"{ratio:.2f}×"


def in_workload_order(groups: Groups) -> Groups:
    """It leaves out a group that is no longer in the workload file."""
    workloads = tomllib.loads((ROOT / "benchmarks/workloads.toml").read_text(encoding="utf-8"))

    def names(tables: dict[str, Any]) -> Iterable[str]:
        for name, value in tables.items():
            yield from (f"{name}.{inner}" for inner in names(value)) if isinstance(value, dict) else [name]

    return {name: groups[name] for name in names(workloads["groups"]) if name in groups}


def machines(groups: Groups) -> str:
    found = {
        f"- {machine['device']}, with "
        + ", ".join(f"{label} {machine[key]}" for key, label in LIBRARIES.items() if key in machine)
        for machine in (group.machine for group in groups.values())
    }
    return "\n".join(sorted(found))


def mean_of(group: Group, candidate: str) -> str:
    if not (speedups := group.speedups(candidate)):
        return ""
    return times(geometric_mean(speedups)) + f" on {len(speedups)}" * (len(speedups) < len(group.cases))


def mean_over_eager(group: Group) -> str:
    pairs = [(case["torch"].seconds, case.leader.seconds) for case in group.cases if case.leader]
    ratios = [eager / ours for eager, ours in pairs if eager and ours]
    return times(geometric_mean(ratios)) if len(ratios) == len(group.cases) else ""


def group_row(name: str, group: Group) -> list[str]:
    not_tuned = any(case.leader and case.leader.name == "stored" for case in group.cases)
    return [
        f"[`{name}`](../{group.path.relative_to(ROOT)})",
        str(len(group.cases)),
        f"**{times(group.mean)}**" + " †" * not_tuned,
        times(min(group.speedups())),
        mean_of(group, "untuned"),
        mean_of(group, "cute"),
        mean_over_eager(group),
    ]


def group_table(groups: Groups) -> str:
    headings = ["Group", "Cases", "Tuned", "Its worst case", "Untuned", "`cute` alone", "Tuned, over eager"]
    return table(headings, (group_row(name, group) for name, group in groups.items()))


def hidden_table(groups: Groups) -> str:
    rows = (group_row(name, group) for name, group in groups.items())
    headings = ["Group", "Tuned", "Its worst case", "Untuned", "`cute` alone"]
    return table(headings, ([row[0], *row[2:6]] for row in rows))


def case_table(cases: Iterable[Race]) -> str:
    rows = []
    for case in cases:
        if (ours := case.leader) and ours.seconds and (peer := case.best_peer) and peer.seconds:
            kernel, speedup = ours.plan.partition(":")[0], times(peer.seconds / ours.seconds)
            rows.append(
                [f"`{case.name}`", f"`{kernel}`", f"{ours.seconds * 1e6:.1f}", f"`{peer.name}`", speedup]
            )
    return table(["Case", "Kernel", "µs", "Best peer", "Speedup"], rows) if rows else "There are none."


def is_loss(case: Race) -> bool:
    name = case.leader.name if case.leader else ""
    return (case.speedup(name) or 1) < 1 and not case.is_tie(name)


def host_time(group: Group) -> str:
    ours, eager = (
        median(seconds * 1e6 for case in group.cases if (seconds := case[name].host_seconds))
        for name in ("tuned", "torch")
    )
    return paragraph(
        f"Over the cases of `matmul.batched`, the median call keeps the host for {ours:.1f} µs, and "
        f"`torch.matmul` keeps it for {eager:.1f} µs."
    )


def measured_on(record: dict[str, Any]) -> str:
    return f"The GPU is an {record['machine']}, with PyTorch {record['torch']}."


def model_means(record: dict[str, Any]) -> str:
    forward, training = (
        geometric_mean(
            row["milliseconds"]["inductor"] / row["milliseconds"]["opsmith"]
            for row in record["rows"]
            if row["step"] == step
        )
        for step in ("forward", "training")
    )
    return f"**{times(forward)}** as fast as on Inductor in inference, and **{times(training)}** in training"


def model_table(record: dict[str, Any]) -> str:
    rows = []
    for row in record["rows"]:
        eager, inductor, ours = (row["milliseconds"][name] for name in ("eager", "inductor", "opsmith"))
        errors = ", ".join(f"{error:.2f}" for error in row["errors"]["opsmith"])
        milliseconds = (f"{each:.2f}" for each in (eager, inductor, ours))
        model = MODELS.get(row["model"], row["model"])
        rows.append([model, row["step"], *milliseconds, times(inductor / ours), errors])
    headings = ["Model", "Step", "Eager, ms", "`torch.compile`", "Opsmith", "Speedup", "Error"]
    summary = f"{measured_on(record)} As a geometric mean, the models run {model_means(record)}."
    return f"{paragraph(summary)}\n\n{table(headings, rows)}"


def pruned_model_table(record: dict[str, Any]) -> str:
    rows = []
    for row in record["rows"]:
        dense, pruned = (
            [row["milliseconds"][f"{kind} {way}"] for way in ("eager", "compiled")]
            for kind in ("dense", "pruned")
        )
        labels = [MODELS.get(row["model"], row["model"]), row["pruning"], f"{row['kept']:.0%}"]
        milliseconds = (f"{each:.2f}" for each in dense + pruned)
        rows.append([*labels, *milliseconds, times(min(dense) / min(pruned)), f"{row['error']:.2f}"])
    headings = ["Model", "Pruning", "Kept", "Dense, ms", "Compiled", "Pruned", "Compiled", "Speedup", "Error"]
    return f"{measured_on(record)}\n\n{table(headings, rows)}"


def generate() -> dict[Path, str]:
    """The up-to-date text of each file."""
    groups, hidden = (in_workload_order(newest_groups(name)) for name in ("h100", "hopper-hidden"))
    models, pruned_models = (
        json.loads((RESULTS / f"{name}-h100.json").read_text(encoding="utf-8"))
        for name in ("models", "pruned-models")
    )
    cases = [case for group in groups.values() for case in group.cases]
    blocks = {
        "machines": machines(groups | {f"hidden {name}": group for name, group in hidden.items()}),
        "groups": group_table(groups),
        "losses": case_table(filter(is_loss, cases)),
        "pruned": case_table(case for case in cases if case.group.startswith(("pruned.", "attention."))),
        "host time": host_time(groups["matmul.batched"]),
        "hopper hidden": hidden_table(hidden),
        "models": model_table(models),
        "pruned models": pruned_model_table(pruned_models),
        "headline": paragraph(f"On Opsmith's backend, whole models run {model_means(models)}."),
    }
    pages = {
        page: BLOCK.sub(lambda old: f"{old[1]}{blocks[old[2]]}\n{old[3]}", page.read_text(encoding="utf-8"))
        for page in (ROOT / "docs/performance.md", ROOT / "README.md")
    }
    return pages | {ROOT / "docs/speed.svg": speed_chart.draw(groups)}


if __name__ == "__main__":
    for path, text in generate().items():
        path.write_text(text, encoding="utf-8")
