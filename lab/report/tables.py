"""Tables, as text cells that the terminal and the HTML report both show.

A row may stand for several runs. A cell is then their mean, followed by their range.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rich import box
from rich.console import Console
from rich.table import Table as RichTable


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1  # how many of the columns name the row

    def show(self, console: Console) -> None:
        console.print(self.title, style="bold")
        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        table.collapse_padding = True
        for index, heading in enumerate(self.header):
            label = index < self.labels
            table.add_column(heading, justify="left" if label else "right", overflow="fold")
        for row in self.rows:
            table.add_row(*row)
        console.print(table)
        console.line()


@dataclass(frozen=True)
class Column[T]:
    heading: str
    value: Callable[[T], float | None]
    style: str = ",.0f"
    missing: str = "-"

    def cell(self, runs: Sequence[T]) -> str:
        found = [value for run in runs if (value := self.value(run)) is not None]
        if not found:
            return self.missing
        mean, low, high = (format(f(found), self.style) for f in (fmean, min, max))
        if len(found) < len(runs):
            return f"{mean} ({len(runs) - len(found)} of {len(runs)}: {self.missing})"
        return mean if low == high else f"{mean} ({low}..{high})"


def tabulate[T](
    title: str,
    labels: list[str],
    rows: Mapping[tuple[str, ...], Sequence[T]],
    columns: Iterable[Column[T]],
) -> Table:
    """Columns that have nothing to say in any row are left out."""
    cells = {c.heading: [c.cell(runs) for runs in rows.values()] for c in columns}
    cells = {heading: column for heading, column in cells.items() if set(column) != {"-"}}
    body = [[*names, *(column[n] for column in cells.values())] for n, names in enumerate(rows)]
    return Table(title, [*labels, *cells], body, len(labels))


def ms(seconds: float | None) -> float | None:
    return None if seconds is None else seconds * 1000
