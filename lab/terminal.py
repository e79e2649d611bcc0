"""What every command needs of its terminal: to be stopped from it, and to report to it."""

import asyncio
import io
import signal
import sys
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import msgspec
import typer
import uvloop
from rich.console import Console
lazy from matplotlib.figure import Figure

from lab.load.loops import allow_many_sockets
from lab.report.page import page
from lab.report.tables import Table


def plain_console() -> Console:
    """Users' text is never markup, and a table that goes to a file is not squeezed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def until_stopped[T](work: Coroutine[Any, Any, T]) -> T:
    """Run `work`, which Ctrl-C, SIGTERM and a closed terminal all cancel."""

    async def guarded() -> T:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    allow_many_sockets()
    try:
        return uvloop.run(guarded())
    except asyncio.CancelledError:
        raise typer.Exit(130) from None


class Reported(Protocol):
    """A dataclass, whose fields become `results.json`."""

    @property
    def summary(self) -> str: ...

    @property
    def warnings(self) -> list[str]: ...


def publish(
    console: Console,
    folder: Path,
    title: str,
    results: Reported,
    tables: Sequence[Table],
    figures: Mapping[str, Figure] | None = None,
    snippet: str = "",
) -> None:
    """Write the files, and only then print: the terminal may have been closed."""
    if tables:
        html = page(title, results.summary, results.warnings, tables, figures or {}, snippet)
        (folder / "report.html").write_text(html, encoding="utf-8")
        (folder / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(results)))
    console.print(f"\n{results.summary}\n")
    for table in tables:
        table.show(console)
    for warning in results.warnings:
        console.print(warning, style="yellow")
    if snippet:
        console.print(snippet, soft_wrap=True)
    if tables:
        console.print(f"Wrote {folder / 'report.html'} and results.json", soft_wrap=True)
