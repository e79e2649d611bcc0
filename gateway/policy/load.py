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
    progress: float | None = None
    """A counter that moves with every step that generates a token."""
    prefix_queries: float | None = None
    prefix_hits: float | None = None
