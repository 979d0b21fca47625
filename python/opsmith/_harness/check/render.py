"""A check's result, for a terminal."""

from rich.console import Console
from rich.table import Column, Table

from opsmith._harness.check.result import ErrorMap, Result, Summary

_SHADES = " ░▒▓"  # quarters of the bound
_REASONS = 2


def print_result(console: Console, result: Result) -> None:
    ran = [summary for summary in result.summaries if summary.checked]
    for operator in dict.fromkeys(summary.operator for summary in ran):
        console.print(summary_table([summary for summary in ran if summary.operator == operator]))
    for line in decline_lines(result.summaries):
        console.print(line, style="dim")
    if gradients := sum(summary.gradients_checked for summary in ran):
        console.print(f"Gradients were checked on {gradients} of the cases.", style="dim")
    if ran and result.device == "cpu":
        console.print("These ran on the CPU: no GPU kernel was checked.", style="dim")
    for failure in result.failures:
        console.print(f"\n{failure}", soft_wrap=True)  # so that the command can be copied
    for summary in [summary for summary in ran if summary.failed and summary.error_over_bound > 1][:1]:
        console.print(f"\nErrors of {summary.kernel} on {summary.error_map_case} (X is past the bound):")
        console.print("\n".join(map_lines(summary.error_map)))
    console.print(f"\n{result.verdict()}", style="green" if result.ok else "bold red")


def summary_table(summaries: list[Summary]) -> Table:
    names = Column(summaries[0].operator, overflow="fold"), Column("Dtype", no_wrap=True)
    figures = ("Checked", "Failed", "Declined", "Configs", "Error/\nbound", "Error/\nPyTorch")
    columns = (Column(name, justify="right", no_wrap=True) for name in figures)
    table = Table(*names, *columns, box=None, padding=(0, 1, 0, 0))
    for s in sorted(summaries, key=lambda s: s.kernel):
        table.add_row(
            s.kernel,
            s.dtype,
            *map(str, (s.checked, s.failed, s.declined)),
            f"{len(s.configs_checked)}/{max(len(s.configs_offered), len(s.configs_checked))}",
            f"{s.error_over_bound:.3g}",
            "" if s.error_over_torch is None else f"{s.error_over_torch:.3g}",
            style="red" if s.failed else None,
        )
    return table


def decline_lines(summaries: list[Summary]) -> list[str]:
    """For each kernel, how many cases it declined, the dtypes that it never ran, and the usual reasons."""
    totals: dict[tuple[str, str], Summary] = {}
    for summary in summaries:
        totals.setdefault((summary.operator, summary.kernel), Summary("", "", "")).add(summary)
    lines = []
    for key, total in totals.items():
        if total.declined:
            never = [s.dtype for s in summaries if (s.operator, s.kernel) == key and not s.checked]
            reasons = sorted(total.decline_reasons, key=lambda reason: -total.decline_reasons[reason])
            whole = f", with all of {', '.join(never)}" if never else ""
            lines.append(f"{key[1]} declined {total.declined}{whole}; e.g. {'; '.join(reasons[:_REASONS])}")
    return lines


def map_lines(error_map: ErrorMap) -> list[str]:
    def shade(ratio: float) -> str:
        return "X" if ratio > 1 else _SHADES[min(int(ratio * len(_SHADES)), len(_SHADES) - 1)]

    return [f"  │{''.join(map(shade, row))}│" for row in error_map]
