"""The commands of `tidegate-lab`. Each is defined beside what it runs."""

import typer

from gateway.config.document import DocumentError
from lab.bench.commands import engine, overhead
from lab.drill.command import run
from lab.errors import LabError
from lab.sweep.command import sweep
from lab.up import up


def dispatch() -> None:
    app = typer.Typer(
        help="Local fleets, overload drills, capacity sweeps and benchmarks.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (up, run, sweep, overhead, engine):
        app.command()(command)
    try:
        app(prog_name="tidegate-lab")
    except (LabError, DocumentError, OSError) as error:
        raise SystemExit(f"tidegate-lab: {error}") from None
