"""Writes a report as one HTML page, with no scripts and nothing to fetch."""

from pathlib import Path

import jinja2

from opsmith._harness import tables
from opsmith._harness.check import render as check
from opsmith._runtime.outputs import Output
from opsmith._tools.report import Report, charts, code_rows


def output(path: Path) -> Output:
    return Output(path, "a report of Opsmith's", _is_report)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return start.startswith(b"<!doctype html>") and b" Opsmith report</title>" in start


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: Path(__file__).with_name(name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        report=report, check=check, tables=tables, charts=charts, code_rows=code_rows
    )
