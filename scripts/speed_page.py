"""Writes the figures of docs/performance.md, the README and its chart, from benchmarks/results/.

In a page, it replaces the lines between `<!-- generated: NAME -->` and `<!-- end -->`. The rest is by hand.
"""

import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import speed_chart

from opsmith._harness import workload_file
from opsmith._harness.bench import records
from opsmith._harness.bench.results import Race, Record

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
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


@dataclass(frozen=True)
class Group:
    path: Path  #: of its newest record
    record: Record  #: of this group's cases alone

    @property
    def speedups(self) -> list[float]:
        """Those of dispatch over the best peer. The worst comes first."""
        return [speedup for speedup, _ in self.record.compared]

    @property
    def mean(self) -> float:
        return geometric_mean(self.speedups)


def newest_groups(name: str, folder: Path = RESULTS) -> dict[str, Group]:
    """Reads `NAME-*.json` and `NAME/*.json`. The records of one commit may share a group's cases."""
    paths = sorted((*folder.glob(f"{name}-*.json"), *folder.glob(f"{name}/*.json")))
    found = {path: records.read(path) for path in paths if not path.name.endswith(".partial.json")}
    groups: dict[str, Group] = {}
    for path, record in sorted(found.items(), key=lambda item: item[1].machine["date"], reverse=True):
        for group, cases in record.groups.items():
            newest = groups.setdefault(group, Group(path, replace(record, races=[]))).record
            if record.machine["commit"] == newest.machine["commit"]:
                known = {case.name for case in newest.races}
                newest.races += [case for case in cases if case.name not in known]
    return groups


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    return "\n".join([head, "|---" * len(headings) + "|", *body])


def paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def times(ratio: float) -> str:
    return f"{ratio:.2f}×"


def in_workload_order(groups: dict[str, Group]) -> dict[str, Group]:
    """It leaves out a group that is no longer in the workload file."""
    workloads = workload_file.read(ROOT / "benchmarks/workloads.toml")
    return {each.group: groups[each.group] for each in workloads if each.group in groups}


def machines(groups: Iterable[Group]) -> str:
    found = {
        f"- {machine['device']}, with "
        + ", ".join(f"{label} {machine[key]}" for key, label in LIBRARIES.items() if key in machine)
        for machine in (group.record.machine for group in groups)
    }
    return "\n".join(sorted(found))


def group_row(name: str, group: Group) -> dict[str, str]:
    cases = group.record.races

    def mean_of(candidate: str) -> str:
        score = group.record.score(name, candidate)
        return times(score.mean) + f" on {score.cases}" * (score.cases < len(cases)) if score else ""

    pairs = [(case["torch"].seconds, case.leader.seconds) for case in cases if case.leader]
    over_eager = [eager / ours for eager, ours in pairs if eager and ours]
    return {
        "Group": f"[`{name}`](../{group.path.relative_to(ROOT)})",
        "Cases": str(len(cases)),
        "Tuned": f"**{times(group.mean)}**" + " †" * ("stored" in group.record.candidates),
        "Its worst case": times(group.speedups[0]),
        "Untuned": mean_of("untuned"),
        "`cute` alone": mean_of("cute"),
        "Tuned, over eager": times(geometric_mean(over_eager)) if len(over_eager) == len(cases) else "",
    }


def group_table(groups: dict[str, Group], without: Sequence[str] = ()) -> str:
    rows = [group_row(name, group) for name, group in groups.items()]
    headings = [heading for heading in rows[0] if heading not in without]
    return table(headings, ([row[heading] for heading in headings] for row in rows))


def case_table(cases: Iterable[Race]) -> str:
    rows = []
    for case in cases:
        if (ours := case.leader) and ours.seconds and (peer := case.best_peer) and peer.seconds:
            kernel, speedup = ours.plan.partition(":")[0], times(peer.seconds / ours.seconds)
            kernel = f"`{kernel}`" if kernel else "one for each pass"
            rows.append([f"`{case.name}`", kernel, f"{ours.seconds * 1e6:.1f}", f"`{peer.name}`", speedup])
    return table(["Case", "Kernel", "µs", "Best peer", "Speedup"], rows) if rows else "There are none."


def is_loss(case: Race) -> bool:
    name = case.leader.name if case.leader else ""
    return (case.speedup(name) or 1) < 1 and not case.is_tie(name)


def host_time(group: Group) -> str:
    ours, eager = (
        median(seconds * 1e6 for case in group.record.races if (seconds := case[name].host_seconds))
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


def drawn_speedups(problems: Record, models: dict[str, Any]) -> tuple[list[float], list[float]]:
    """Those of the problems over eager PyTorch, and those of the models over Inductor."""
    rows = (row["milliseconds"] for row in models["rows"])
    return [each for each, _ in problems.compared], [row["inductor"] / row["opsmith"] for row in rows]


def defaults_table(problems: Record, models: dict[str, Any]) -> str:
    kinds = (
        ("[products and convolutions](../benchmarks/results/drawn-problems-h100.json)", "Eager PyTorch"),
        ("[models, forward](../benchmarks/results/drawn-models-h100.json)", "`torch.compile`"),
    )
    rows = []
    for (kind, peer), found in zip(kinds, drawn_speedups(problems, models), strict=True):
        losses = f"{sum(each < 0.9 for each in found) / len(found):.1%}"
        mean = f"**{times(geometric_mean(found))}**"
        rows.append([f"{len(found)} {kind}", peer, mean, losses, times(min(found))])
    headings = ["Drawn", "Peer", "Geometric mean", "Under 0.9", "Worst"]
    return f"{measured_on(models)}\n\n{table(headings, rows)}"


def headline(problems: Record, drawn_models: dict[str, Any], listed_models: dict[str, Any]) -> str:
    of_problems, of_models = drawn_speedups(problems, drawn_models)
    return paragraph(
        f"On an H100 with default settings, {len(of_problems)} products and convolutions drawn at random run "
        f"**{times(geometric_mean(of_problems))}** as fast as in eager PyTorch, and the worst at "
        f"{times(min(of_problems))}. On Opsmith's backend, {len(of_models)} models drawn from timm and "
        f"transformers run **{times(geometric_mean(of_models))}** as fast as under plain `torch.compile`, "
        f"and the worst at {times(min(of_models))}. "
        f"Tuned, the listed models run {model_means(listed_models)}."
    )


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
    problems = records.read(RESULTS / "drawn-problems-h100.json")
    models, pruned_models, drawn_models = (
        json.loads((RESULTS / f"{name}-h100.json").read_text(encoding="utf-8"))
        for name in ("models", "pruned-models", "drawn-models")
    )
    cases = [case for group in groups.values() for case in group.record.races]
    blocks = {
        "machines": machines([*groups.values(), *hidden.values()]),
        "groups": group_table(groups),
        "losses": case_table(filter(is_loss, cases)),
        "pruned": case_table(case for case in cases if case.group.startswith(("pruned.", "attention."))),
        "host time": host_time(groups["matmul.batched"]),
        "hopper hidden": group_table(hidden, without=["Cases", "Tuned, over eager"]),
        "models": model_table(models),
        "pruned models": pruned_model_table(pruned_models),
        "defaults": defaults_table(problems, drawn_models),
        "headline": headline(problems, drawn_models, models),
    }
    pages = {
        page: BLOCK.sub(lambda old: f"{old[1]}{blocks[old[2]]}\n{old[3]}", page.read_text(encoding="utf-8"))
        for page in (ROOT / "docs/performance.md", ROOT / "README.md")
    }
    chart = speed_chart.draw({name: group.mean for name, group in groups.items()})
    return pages | {ROOT / "docs/speed.svg": chart}


if __name__ == "__main__":
    for path, text in generate().items():
        path.write_text(text, encoding="utf-8")
