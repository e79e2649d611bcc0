"""Durations and sizes as people write them: `1.5s`, `1500ms`, `1m30s`, `256MiB`."""

import math
import re
from typing import Annotated

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema

_SECONDS = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 1e-3}
_SPELLINGS = {"min": "m", "sec": "s"}
_BYTES = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "GB": 10**9, "MB": 10**6, "KB": 10**3, "B": 1}
_QUANTITY = re.compile(r"\s*(\d{1,18}(?:\.\d*)?|\.\d+)(?!\d)\s*([A-Za-z]*)\s*")


def parse_duration(value: object) -> float:
    """Seconds. Text needs its unit, since a bare `40` may mean milliseconds as well as seconds."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    text = str(value)
    parts = [(float(n), _SPELLINGS.get(unit, unit)) for n, unit in _QUANTITY.findall(text)]
    if parts and not _QUANTITY.sub("", text):
        if all(unit in _SECONDS for _, unit in parts):
            return sum(number * _SECONDS[unit] for number, unit in parts)
        if parts == [(0, "")]:
            return 0.0
    raise ValueError("should be a duration with its unit, such as 500ms, 1.5s or 10m")


def parse_size(value: object) -> int:
    """Bytes, from a bare number or one with a binary or decimal unit."""
    if match := _QUANTITY.fullmatch(str(value)):
        for unit, factor in _BYTES.items():
            if unit.lower() == (match[2] or "B").lower():
                return round(float(match[1]) * factor)
    raise ValueError("should be a size, such as 512KiB or 256MiB")


def format_duration(seconds: float) -> str:
    for unit in ("h", "m"):
        if seconds and seconds % _SECONDS[unit] == 0:
            return f"{seconds / _SECONDS[unit]:.0f}{unit}"
    number, unit = (seconds * 1000, "ms") if 0 < seconds < 1 else (seconds, "s")
    return f"{number:f}".rstrip("0").rstrip(".") + unit


def format_size(size: int) -> str:
    return next(f"{size // factor}{unit}" for unit, factor in _BYTES.items() if size % factor == 0)


Duration = Annotated[
    float,
    Field(ge=0, lt=math.inf),
    BeforeValidator(parse_duration),
    PlainSerializer(format_duration, when_used="json"),
    WithJsonSchema({"type": "string", "format": "tidegate-duration", "examples": ["1.5s"]}),
]
Size = Annotated[
    int,
    Field(gt=0),
    BeforeValidator(parse_size),
    PlainSerializer(format_size, when_used="json"),
    WithJsonSchema({"type": ["string", "integer"], "format": "tidegate-size"}),
]
