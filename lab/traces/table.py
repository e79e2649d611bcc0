"""Reading a trace's file: lazily, since some have millions of rows, and checking every cell."""

import csv
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from lab.errors import LabError
from lab.scenario.lengths import MAX_TOKENS

_DELIMITERS = ",;\t"
_HEADER_WITHIN = 20  # lines, since a spreadsheet may have a title above it
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 1.250 and 1,250 may be thousands, or decimals
_SLASH_DATE = re.compile(r"(\d{1,4})[/.](\d{1,2})[/.](\d{1,4})[ T]+(\d{1,2})(:\S+)")


class Column(NamedTuple):
    name: str
    parse: Callable[[str], Any]  # raises ValueError
    expected: str


def _number(text: str) -> float:
    """With a decimal point or comma."""
    number = float(text.replace(",", "."))
    if not 0 <= number < math.inf or ("," in text and _GROUPED.fullmatch(text)):
        raise ValueError
    return number


def _tokens(text: str) -> int:
    count = _number(text)  # data frames write 374.0
    if not count.is_integer() or count > MAX_TOKENS or _GROUPED.fullmatch(text):
        raise ValueError
    return int(count)


def tokens(name: str) -> Column:
    return Column(name, _tokens, f"a whole number from 0 to {MAX_TOKENS}")


def seconds(name: str) -> Column:
    return Column(name, _number, "a number of seconds, such as 1.25")


def dates(name: str) -> Column:
    """As seconds, in UTC unless a zone is given. 01/02/2024 follows the order of earlier rows."""
    day_first: bool | None = None

    def parse(text: str) -> float:
        nonlocal day_first
        if match := _SLASH_DATE.fullmatch(text):
            year, month, day, hour = map(int, match.groups()[:4])
            if len(match[1]) < 4:
                first, second, year = year, month, day
                if day_first is None and max(first, second) > 12:
                    day_first = first > 12
                if len(match[3]) < 4 or (day_first is None and first != second):
                    raise ValueError
                day, month = (first, second) if day_first else (second, first)
            text = f"{year}-{month:02}-{day:02} {hour:02}{match[5]}"
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    return Column(name, parse, "a time that reads only one way, such as 2024-05-10 00:00:01.25")


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except OSError as error:
        raise LabError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise LabError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except csv.Error as error:
        raise LabError(f"{path}: not CSV: {error}") from None


def read_table(path: Path, *layouts: Sequence[Column]) -> Iterator[tuple[int, list[Any]]]:
    """Each row's line number and values, in the first layout whose columns the header has."""
    with opened(path) as file:
        header_line, delimiter, names, layout = _header(path, file, layouts)
        places = [(names.index(column.name.casefold()), column) for column in layout]
        rows = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
        for row in rows:
            line = header_line + rows.line_num
            if not "".join(row).strip():
                continue
            try:
                if len(row) < len(names) or any(map(str.strip, row[len(names) :])):
                    raise ValueError(f"{len(row)} fields, but the header has {len(names)}")
                values = [_cell(row[place].strip(), column) for place, column in places]
            except ValueError as error:
                raise LabError(f"{path}:{line}: {error}") from None
            yield line, values


def _header(
    path: Path, file: TextIO, layouts: Sequence[Sequence[Column]]
) -> tuple[int, str, list[str], Sequence[Column]]:
    first = ""
    for line, text in enumerate(islice(file, _HEADER_WITHIN), start=1):
        first = first or text.strip()
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
            names = [cell.strip().casefold() for cell in cells]
            for layout in layouts:
                if all(column.name.casefold() in names for column in layout):
                    return line, delimiter, names, layout
    wanted = " or ".join(",".join(column.name for column in layout) for layout in layouts)
    raise LabError(f"{path}: found {first[:80]!r}; expected a header with {wanted}")


def _cell(text: str, column: Column) -> object:
    try:
        return column.parse(text)
    except ValueError:
        raise ValueError(f"{column.name} is {text!r}; expected {column.expected}") from None
