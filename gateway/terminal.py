"""`/status`, for a terminal. Every cell is `Text`, so that a name is never read as markup."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

MOST_TENANTS = 20
_STYLES = {"critical": "bold red", "warning": "bold yellow", "up": "green", "draining": "yellow"}

type Status = dict[str, Any]


def render(status: Status) -> Iterator[RenderableType]:
    """The findings come last, where they are still on the screen."""
    yield from _summary(status)
    for name, pool in status["pools"].items():
        yield from _pool(name, pool)
    yield from _tenants(status["tenants"])
    for finding in status["findings"]:
        yield _text(finding["title"], _STYLES[finding["severity"]]).append(
            f" [{finding['id']}]", "not bold dim"
        )
        for line in (*finding["evidence"], f"What to do: {finding['advice']}"):
            yield Padding.indent(_text(line), 2)
    if not status["findings"]:
        yield _text("No findings.", "green")


def _summary(status: Status) -> Iterator[Text]:
    recent = status["recent"]
    yield _text(
        f"{'Ready' if status['ready'] else 'Not ready'}: {status['running']} running, "
        f"{status['queued']} queued of {status['max_queued']}; mode {status['mode']}, "
        f"state {status['state']}, gateways {status['gateways']}",
        "bold" if status["ready"] else "bold red",
    )
    yield _text(
        f"Last {recent['seconds']} s: goodput {recent['goodput']:.1f}/s, "
        f"refused {_share(recent['refused_share'])}, retries joined {recent['joined']:.1f}/s, "
        f"work wasted {_share(recent['wasted_share'])}\n"
    )


def _pool(name: str, pool: Status) -> Iterator[RenderableType]:
    queued = ", ".join(f"{count:.0f} {priority}" for priority, count in pool["queued"].items())
    facts = f": queued {queued}; desired replicas {pool['desired_replicas']}"
    if cost := pool["recent"]["cost_per_million_tokens"]:
        facts += f"; cost {cost:,.3f} per 1M tokens delivered"
    yield Text.assemble(_text(f"Pool {name}", "bold"), facts)
    rows = (
        (
            url,
            _text(replica["state"], _STYLES.get(replica["state"], "red")),
            replica["engine"],
            str(replica["calls"]),
            _share(replica["kv_usage"]),
            _seconds(replica["seconds_per_token"]),
        )
        for url, replica in pool["replicas"].items()
    )
    yield _table(("Replica", "State", "Engine", "Calls", "KV", "Per token"), rows)


def _tenants(tenants: Status) -> Iterator[RenderableType]:
    """Those with the most calls that were not on time come first."""
    active = [(name, t, t["recent"]) for name, t in tenants.items() if t["recent"]]
    active.sort(key=lambda row: -sum(row[2][key] for key in ("late", "refused", "failed")))
    rows = (
        (
            name,
            tenant["priority"],
            _share(recent["on_time"]),
            _seconds(recent["first_token"], tenant["slo"]["ttft"]),
            _seconds(recent["time_per_token"], tenant["slo"]["tpot"]),
            f"{recent['goodput']:.1f}/s",
            f"{recent['refused']:.1f}/s",
        )
        for name, tenant, recent in active[:MOST_TENANTS]
    )
    if active:
        heads = ("Tenant", "Priority", "On time", "TTFT/slo", "TPOT/slo", "Goodput", "Refused")
        yield _table(heads, rows)
    shown = min(len(active), MOST_TENANTS)
    if shown < len(tenants):
        idle, hidden = len(tenants) - len(active), len(active) - shown
        yield _text(f"Tenants not shown: {idle:,} idle, {hidden:,} active (see --json)\n", "dim")


def _table(heads: Iterable[str], rows: Iterable[Iterable[str | Text]]) -> RenderableType:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for head in heads:
        table.add_column(head, overflow="fold")  # a URL is there to be given to `drain`
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else _text(cell) for cell in row))
    return Padding(table, (0, 0, 1, 0), expand=False)


def _text(words: str, style: str = "") -> Text:
    """Without the escape codes that a terminal would obey."""
    return Text("".join(c if c.isprintable() or c == "\n" else "\ufffd" for c in words), style)


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _seconds(seconds: float | None, objective: float | None = None) -> str:
    text = (
        "-" if seconds is None else f"{seconds:.1f}s" if seconds >= 1 else f"{seconds * 1e3:.0f}ms"
    )
    return f"{text}/{_seconds(objective)}" if objective else text
