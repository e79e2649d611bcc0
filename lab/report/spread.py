"""Percentiles, by nearest rank: each is a value that occurred."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Spread:
    p50: float | None
    p90: float | None
    p95: float | None
    p99: float | None


def spread(values: Iterable[float | None]) -> Spread:
    """Of the values that are not None."""
    ordered = sorted(value for value in values if value is not None)
    ranks = (math.ceil(share * len(ordered)) for share in (0.5, 0.9, 0.95, 0.99))
    return Spread(*(ordered[rank - 1] if rank else None for rank in ranks))
