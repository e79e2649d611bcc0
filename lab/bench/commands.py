"""`tidegate-lab overhead` and `tidegate-lab engine`: their options, and their reports."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Exit, Option

from lab.bench import cost
from lab.bench import engine as engine_bench
from lab.bench import overhead as overhead_bench
from lab.bench.figures import Findings
from lab.options import chosen
from lab.terminal import plain_console, publish, until_stopped


def _only(known: Sequence[str]) -> Any:
    return Option(help=f"Only this one; repeatable: {', '.join(known)}.")


def overhead(
    case: Annotated[list[str] | None, _only(overhead_bench.CASES)] = None,
    arm: Annotated[list[str] | None, _only(cost.ARMS)] = None,
    seconds: Annotated[float, Option(min=0.01, max=5, help="Of load, for a sample.")] = 1,
    rounds: Annotated[int, Option(min=1, max=100, help="Samples of each figure.")] = 3,
    out: Annotated[Path, Option(help="Folder for the report.")] = Path("results/overhead"),
) -> None:
    """Measure what the gateway itself costs, beside other proxies."""
    console = plain_console()
    cases, arms = chosen("case", case, overhead_bench.CASES), chosen("arm", arm, cost.ARMS)
    work = overhead_bench.overhead(cases, arms, cost.Effort(seconds, rounds), out, console)
    _report(console, out, "Overhead", until_stopped(work))


def engine(
    arm: Annotated[list[str] | None, _only(engine_bench.ARMS)] = None,
    batch: Annotated[
        list[int] | None, Option(min=1, max=256, help="Repeatable. Default: 1, 8 and 32.")
    ] = None,
    rounds: Annotated[int, Option(min=1, max=100, help="Samples of each figure.")] = 3,
    out: Annotated[Path, Option(help="Folder for the report.")] = Path("results/engine"),
) -> None:
    """Measure the replica's speed on one core, beside transformers and llama.cpp."""
    console = plain_console()
    arms, batches = chosen("arm", arm, engine_bench.ARMS), batch or engine_bench.BATCHES
    work = engine_bench.engine(arms, batches, rounds, out, console)
    _report(console, out, "Engine", until_stopped(work))


def _report(console: Console, folder: Path, title: str, findings: Findings) -> None:
    tables = [figures.table() for figures in findings.figures if figures.samples]
    publish(console, folder, title, findings, tables)
    raise Exit(findings.failed or not tables)
