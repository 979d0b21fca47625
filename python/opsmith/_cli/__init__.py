"""The `opsmith` command. Exit status: 0 fine, 1 a finding, 2 wrong use."""

import io
import sys

import typer

from opsmith._cli import bench, build, check, doctor, explain, inspect, new, profile, report, tune
from opsmith._runtime.native import core

app = typer.Typer(
    help="Develop GPU operators: check them, time them and read their machine code.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


app.command()(new.new)
app.command()(bench.bench)
app.command()(check.check)
app.command()(explain.explain)
app.command()(tune.tune)
app.command()(inspect.inspect)
app.command()(profile.profile)
app.command()(report.report)
app.command()(build.build)
app.command()(doctor.doctor)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A locale without "µ" mustn't cost the results.
    try:
        app()
    except (ValueError, TypeError, OSError, ImportError, core.Unsupported) as error:
        lacks_torch = isinstance(error, ImportError) and error.name == "torch"
        remedy = ". This command needs PyTorch: pip install torch" if lacks_torch else ""
        print(f"opsmith: {error}{remedy}", file=sys.stderr)
        sys.exit(2)
    except (RuntimeError, MemoryError) as error:
        print(f"opsmith: {error}", file=sys.stderr)
        sys.exit(1)
