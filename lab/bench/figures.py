"""What a benchmark found: every sample for the JSON, and medians for the reader."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from lab.report.tables import Table


def in_turn[T](arms: Sequence[T], rounds: int) -> Iterator[T]:
    """Each arm once a round, and another first each time, so that noise falls on all alike."""
    for number in range(rounds):
        for place in range(len(arms)):
            yield arms[(number + place) % len(arms)]


@dataclass
class Figures:
    title: str
    label: str  # what a row is
    baselines: Sequence[str] = ()  # rows are compared with the highest of these
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by row and column

    def add(self, row: str, column: str, value: float) -> None:
        self.samples.setdefault(row, {}).setdefault(column, []).append(value)

    def table(self) -> Table:
        rows = self.samples
        cells = {self.label: list(rows)}
        for column in dict.fromkeys(column for row in rows.values() for column in row):
            cells[column] = [_cell(row.get(column, [])) for row in rows.values()]
            medians = {name: median(row[column]) for name, row in rows.items() if column in row}
            if present := [name for name in self.baselines if name in medians]:
                best = max(present, key=medians.__getitem__)
                cells[f"{column} / {best}"] = [
                    f"{medians[name] / medians[best]:,.2f}x" if name in medians else "-"
                    for name in rows
                ]
        return Table(self.title, list(cells), [*map(list, zip(*cells.values(), strict=True))])


def _cell(samples: list[float]) -> str:
    if not samples:
        return "-"
    middle = median(samples)
    style = ",.0f" if middle >= 100 else ".1f" if middle >= 1 else ".2f"
    spread = f" ({min(samples):{style}}..{max(samples):{style}})" if len(samples) > 1 else ""
    return f"{middle:{style}}{spread}"


@dataclass
class Findings:
    summary: str
    figures: list[Figures] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failed: bool = False
