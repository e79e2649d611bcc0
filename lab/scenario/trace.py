"""Arrival times and token counts, in the CSV layouts of two public traces.

Azure LLM inference (github.com/Azure/AzurePublicDataset) gives dates, BurstGPT
(github.com/HPMLL/BurstGPT) seconds. Both run to millions of rows, so they are read lazily.
"""

import csv
import math
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from lab.errors import LabError
from lab.scenario.lengths import MAX_TOKENS

_EPOCH = datetime(1970, 1, 1)  # a time with no zone is UTC


class Arrival(NamedTuple):
    at: float  # seconds since the first row
    prompt: int
    output: int


def _date(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return moment.timestamp() if moment.tzinfo else (moment - _EPOCH).total_seconds()


def _tokens(text: str) -> float:
    count = float(text)  # data frames write 374.0
    return count if count.is_integer() and 0 <= count <= MAX_TOKENS else math.nan


class _Column(NamedTuple):
    name: str
    parse: Callable[[str], float] = _tokens
    expected: str = f"a whole number from 0 to {MAX_TOKENS}"


_LAYOUTS = (
    (
        _Column("TIMESTAMP", _date, "a time such as 2024-05-10 00:00:01.25"),
        _Column("ContextTokens"),
        _Column("GeneratedTokens"),
    ),
    (
        _Column("Timestamp", float, "a number of seconds"),
        _Column("Request tokens"),
        _Column("Response tokens"),
    ),
)


def read_trace(path: Path) -> Iterator[Arrival]:
    """The rows in order. Those with no tokens, which record failed requests, are left out."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from _arrivals(enumerate(csv.reader(file, strict=True), start=1), path)
    except OSError as error:
        raise LabError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise LabError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except csv.Error as error:
        raise LabError(f"{path}: not CSV: {error}") from None


def _arrivals(lines: Iterator[tuple[int, list[str]]], path: Path) -> Iterator[Arrival]:
    rows = ((line, row) for line, row in lines if "".join(row).strip())
    line, header = next(rows, (1, []))
    names = [name.strip().casefold() for name in header]
    layout = next((cs for cs in _LAYOUTS if all(c.name.casefold() in names for c in cs)), None)
    if layout is None:
        wanted = " or ".join(",".join(column.name for column in columns) for columns in _LAYOUTS)
        found = ",".join(header)[:80]
        raise LabError(
            f"{path}:{line}: found {found!r}; expected a comma-separated header with {wanted}"
        )
    places = [(names.index(column.name.casefold()), column) for column in layout]
    first, latest = None, -math.inf
    for line, row in rows:
        try:
            if len(row) < len(names) or any(row[len(names) :]):
                raise ValueError(f"{len(row)} fields, but the header has {len(names)}")
            at, prompt, output = [_cell(row[i].strip(), column) for i, column in places]
            if at < latest:
                raise ValueError("earlier than the row before it; sort the rows by time")
        except ValueError as error:
            raise LabError(f"{path}:{line}: {error}") from None
        first, latest = at if first is None else first, at
        if prompt and output:
            yield Arrival(at - first, int(prompt), int(output))


def _cell(text: str, column: _Column) -> float:
    try:
        value = column.parse(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{column.name} is {text!r}; expected {column.expected}")
    return value
