import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from opsmith._cli import options
from opsmith._cli.compiling import compiling
from opsmith._cli.options import leave_stdout_to, print_json, with_matrices
from opsmith._harness import targets
from opsmith._harness.workload import Workload
from opsmith._jit.options import BuildOptions
from opsmith._jit.recipe import is_loadable
from opsmith._runtime.native import core
from opsmith._runtime.paths import cache_folder
from opsmith._tools.distributed import join_ranks
from opsmith._tools.tune import autotune, exports
from opsmith._tools.tune.autotune import Result
from opsmith._tools.tune.extended import LoadedVariants, load_variants


@compiling
def tune(
    context: typer.Context,
    target: Annotated[
        str | None, typer.Argument(help="An operator's name or path, or a workload file.", show_default=False)
    ] = None,
    workloads: options.Workloads = None,
    group: options.Group = None,
    shape: options.Shape = None,
    matrix: options.Matrix = None,
    dtype: options.Dtype = None,
    kernel: options.Kernel = None,
    device: options.Device = None,
    again: Annotated[bool, typer.Option("--again", help="Tune even what has a stored winner.")] = False,
    extended: Annotated[
        bool, typer.Option("--extended", help="Also compile and tune further kernels.")
    ] = False,
    merge: Annotated[
        list[Path] | None, typer.Option(help="First add an exported store to this one. May be repeated.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(help="Afterwards write the whole store to this file.")
    ] = None,
    json: options.Json = False,
    *,
    build: BuildOptions,
) -> None:
    """Autotune: time the kernels, and store the winners. Under torchrun, the ranks share the problems."""
    if not (target or workloads or merge or export):
        raise ValueError("there is nothing to tune: give an operator, a workload file, --merge or --export")
    if target and not workloads and _is_workload_file(Path(target)):
        workloads, target = Path(target), None
    output = exports.output(export) if export else None
    leave_stdout_to(output, context)

    def say(line: str) -> None:
        stream = sys.stderr if json else sys.stdout
        stream.write(f"{line}\n")  # Ranks share the stream, so a line is written in one piece.
        stream.flush()

    with warnings.catch_warnings(), join_ranks() as ranks:
        warnings.showwarning = lambda text, *_, **__: print(f"opsmith: warning: {text}", file=sys.stderr)
        device, loaded = ranks.device(device), targets.built(target, build)
        wanted: list[Workload] = []
        if target or workloads or shape or matrix or group:  # Otherwise the command only merges or exports.
            shapes = with_matrices(shape, matrix)
            wanted = targets.workloads_of(loaded, device, shapes, dtype or (), workloads, group or ())
        if workloads and not (wanted := list({repr(each): each for each in wanted}.values())):
            narrowed = " that was asked for" if target or dtype or group else ""
            raise ValueError(f"{workloads} has no problem{narrowed}")
        merged = [exports.merge(path) for path in merge or ()]
        variants = load_variants(wanted, device, kernel, say) if extended else LoadedVariants()
        results: list[Result] = []
        try:
            for number, workload in ranks.share(list(enumerate(wanted, 1))):
                results.append(result := autotune.run(workload, device, kernel, again=again))
                result.rank = ranks.rank
                variants.cache_winner(workload, result.winner)
                say(f"[{number}/{len(wanted)}] {result.name}: {_describe(result)}")
        except KeyboardInterrupt:
            say(f"interrupted after {len(results)} problem(s), whose winners are kept: run it again to go on")
            raise
        results = ranks.gather(results)
        for workload, result in zip(wanted, results, strict=True):  # Other ranks may have other caches.
            variants.cache_winner(workload, result.winner)
        ranks.merge_stores()
        exported = exports.write(output) if output and ranks.rank == 0 else None
    if ranks.rank > 0:
        return

    for file in merged:
        say("merged {file}: {added} added, {kept} already stored, {unusable} unusable".format_map(file))
    if results:
        statuses = Counter(result.status for result in results)
        counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
        by = f" by {ranks.size} ranks" if ranks.size > 1 else ""
        say(f"{counts}, on {device}{by}; the store is in {cache_folder()}")
    if extended:
        say(f"kept {', '.join(sorted(variants.cached)) or 'no variant'}")
    withheld = bool(export) and exported is None
    if withheld:
        say(f"the store in {cache_folder()} is empty, so {export} was left as it is")
    elif export:
        say(f"exported {exported} result(s) to {export}")
    if json:
        print_json(
            {"version": 1, "device": device, "results": results, "merged": merged, "exported": exported}
            | {"kept": sorted(variants.cached), "unbuilt": variants.errors}
        )
    lost = withheld or (core.has_unsaved_results() and not export)
    unusable = bool(variants.errors) or any(file["unusable"] for file in merged)
    raise typer.Exit(_status(results) or int(lost or unusable))


def _is_workload_file(path: Path) -> bool:
    """A recording may have any name."""
    return path.suffix.lower() == ".toml" or (path.is_file() and not is_loadable(path))


def _describe(result: Result) -> str:
    if result.winner is None:
        return result.error or "its output is empty, so nothing runs"
    checked = sum(trial["outcome"] in ("finalist", "slower") for trial in result.trials)
    how = f"best of {checked} in {result.race_seconds:.2f} s" if result.trials else "already stored"
    return f"{result.winner} at {(result.seconds or 0) * 1e6:,.1f} µs ({how})"


def _status(results: Sequence[Result]) -> int:
    if any(result.status == "invalid" for result in results):
        return 2
    outcomes = {trial["outcome"] for result in results for trial in result.trials}
    return int("failed" in outcomes | {result.status for result in results})
