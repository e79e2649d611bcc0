"""What an engine says about itself."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Load:
    """One scrape. A figure that the engine does not report is None."""

    kv_usage: float | None = None
    """From 0 to 1."""
    kv_capacity: float | None = None
    """In tokens."""
    waiting: float | None = None
    running: float | None = None
    preemptions: float | None = None
    generated: float | None = None
    """Output tokens, counted as they are generated."""
    steps: float | None = None
    prefix_queries: float | None = None
    prefix_hits: float | None = None
