"""Formats tables and figures, for the terminal and the report's page alike."""

import io
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Column, Table
from rich.text import Text


@dataclass(frozen=True)
class Rows:
    #: A heading that begins with ">" is over numbers, which go to the right.
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    failed: Sequence[int] = ()  #: These rows are shown in red.

    def __rich__(self) -> Table:
        columns = (
            Column(text(x.lstrip(">")), justify="right", no_wrap=True)
            if x[:1] == ">"
            else Column(text(x), overflow="fold")
            for x in self.headings
        )
        table = Table(*columns, box=None, pad_edge=False)
        for index, row in enumerate(self.rows):
            table.add_row(*map(text, row), style="red" if index in self.failed else None)
        return table


class Facts:
    """Labelled values. They are wrapped only in a terminal, so that a log can be searched."""

    def __init__(self, rows: Iterable[tuple[str, str]], indent: int = 2) -> None:
        self._rows = [(" " * indent + label, value) for label, value in rows]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        margin = max((len(label) for label, _ in self._rows), default=0) + 2
        width = max(options.max_width - margin, 20)
        for label, value in self._rows:
            lines = value.split("\n")
            if console.is_terminal:
                lines = [
                    part for line in lines for part in textwrap.wrap(line, width, break_on_hyphens=False)
                ]
            for index, line in enumerate(lines):
                yield Text.assemble((("" if index else label).ljust(margin), "dim"), text(line))


def text(words: str, style: str = "") -> Text:
    """Names come from users' files, whose control characters mustn't reach the terminal."""
    return Text("".join(c if c.isprintable() or c == "\n" else "?" for c in words), style)


def verdict(words: str, ok: bool) -> Text:
    return text(words, "bold green" if ok else "bold red")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def figure(value: float | None, unit: float = 1) -> str:
    """Writes three digits or more, without an exponent."""
    if not value:
        return "–"
    value /= unit
    decimals = 2 - math.floor(math.log10(value))
    return f"{value:,.{min(max(decimals, int(value < 1000)), 6)}f}"


def percent(share: float | None, digits: int = 1) -> str:
    return "–" if share is None else f"{share:.{digits}%}"


def show(console: Console, items: Iterable[RenderableType]) -> None:
    """Only a terminal has a width, and only tables are folded to it, so that a command can be copied."""
    if not console.is_terminal:
        console = Console(file=console.file, width=1000)
    for item in items:
        console.print(text(item) if isinstance(item, str) else item, soft_wrap=not isinstance(item, Rows))


def as_text(items: Iterable[RenderableType]) -> str:
    file = io.StringIO()
    show(Console(file=file, force_terminal=False), items)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())
