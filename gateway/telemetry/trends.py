"""What the changes in one pool's figures mean.

A trend compares the last 30 s with the minutes before them, and needs enough calls on both sides:
a quiet pool, or one whose traffic merely rose or fell, shows none.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gateway.telemetry.ailments import Ailment
from gateway.telemetry.figures import Figures, total
from gateway.telemetry.history import RECENT

ENOUGH = 10  # calls, before a mean or a share is believed
STANDING = 5  # steps for which a queue must have stood
FULL_KV = 0.8


class Windows(NamedTuple):
    """Of one pool."""

    before: Figures
    now: Figures
    latest: Figures
    """The last 10 s. A sign must show here too, or the trouble is already over."""

    @property
    def comparable(self) -> bool:
        return min(self.before.delivered, self.now.delivered) >= ENOUGH

    def starts_slower(self) -> bool:
        return self._rose("first_token", 1.5, 0.25)

    def runs_slower(self, factor: float) -> bool:
        return self._rose("time_per_token", factor, 0.005)

    def _rose(self, figure: str, factor: float, least: float) -> bool:
        old, *new = (getattr(window, figure) for window in self)
        if not self.comparable or old is None:
            return False
        return all((value or 0) >= max(old * factor, old + least) for value in new)

    def change(self, what: str, figure: str, form: str) -> str:
        old, new = getattr(self.before, figure), getattr(self.now, figure)
        if new is None:
            return ""
        was = f" (was {form.format(old)})" if old is not None and self.before.seconds else ""
        return f"{what} {form.format(new)}{was}"

    def latency(self) -> str:
        first = self.change("first token", "first_token", "{:.2f} s")
        return _listed(first, self.change("per token", "time_per_token", "{:.3f} s"))

    def throughput(self) -> str:
        return self.change("tokens/s per replica", "throughput", "{:,.0f}")


def examine(
    steps: list[Figures], desired: float, *, shedding: bool
) -> Iterator[tuple[Ailment, str | None]]:
    """Ailments with their evidence, if there is any. `shedding`: attempts are being refused."""
    if not steps or not steps[-1].replicas:
        return
    # In the baseline, idle steps would make any traffic look like a rise.
    busy = (step for step in steps[:-RECENT] if step.engine_running or step.delivered)
    pool = Windows(total(busy), total(steps[-RECENT:]), total(steps[-STANDING:]))
    # A sample may catch the queue empty for a moment, even under overload.
    standing = sum(step.queue > 0 for step in steps[-STANDING:]) >= STANDING - 1
    if standing and (evidence := _starved(pool)):
        yield Ailment.STARVED_SCHEDULER, evidence
    elif standing and (evidence := _overload(pool, shedding=shedding)):
        up = steps[-1].mean(steps[-1].replicas)
        yield Ailment.OVERLOAD, f"{evidence}; replicas: {up:.0f} up, {desired:.0f} desired"
    else:
        yield Ailment.KV_PRESSURE, _kv_pressure(pool)
    yield Ailment.SLOWDOWN, _slowdown(pool, steps[-1])
    yield Ailment.PREFIX_HITS_DROPPED, _prefix_hits(pool)


def _overload(pool: Windows, *, shedding: bool) -> str | None:
    now = pool.now
    long_waits = now.mean(now.high + now.normal) >= 1 and now.waits >= now.started
    if pool.starts_slower() or shedding or long_waits:
        kv = pool.change("KV use", "kv_usage", "{:.0%}") if _tight(now) else ""
        return _listed(pool.change("queue", "queue", "{:.0f}"), pool.latency(), kv)
    return None


def _starved(pool: Windows) -> str | None:
    before, *since = pool
    halved = all(
        w.batch <= before.batch / 2 and w.throughput <= before.throughput / 2 for w in since
    )
    if halved and before.delivered >= ENOUGH and before.batch >= 2 and not _tight(pool.latest):
        batch = pool.change("batch size", "batch", "{:.1f}")
        return _listed(f"{pool.latest.queue:.0f} calls waiting", batch, pool.throughput())
    return None


def _kv_pressure(pool: Windows) -> str | None:
    before, now, latest = pool
    flat = now.queue <= 1.5 * before.queue + 2
    slower = flat and (pool.starts_slower() or pool.runs_slower(1.5))
    preempting = latest.preemptions and now.preemptions >= max(now.started / 10, ENOUGH)
    if preempting or (slower and _tight(latest)):
        kv = pool.change("KV use", "kv_usage", "{:.0%}")
        return _listed(pool.latency(), kv, f"{now.preemptions:.0f} preemptions")
    return None


def _slowdown(pool: Windows, newest: Figures) -> str | None:
    """More traffic would explain slower steps, but then the engines would get more done."""
    before, now, _ = pool
    if not pool.runs_slower(2) or _tight(now) or now.throughput > 1.1 * before.throughput:
        return None
    pace = newest.time_per_token or (math.inf if newest.batch else 0)
    if pace < 2 * (before.time_per_token or 0):  # a busy spell is fading from the windows
        return None
    old, new = (window.batch / (window.time_per_token or math.inf) for window in (before, now))
    return _listed(pool.latency(), pool.throughput()) if new <= 1.25 * old else None


def _prefix_hits(pool: Windows) -> str | None:
    old, new = pool.before.prefix_hit_rate or 0, pool.now.prefix_hit_rate
    if pool.comparable and new is not None and old >= 0.2 and new <= old / 2:
        return pool.change("hit rate", "prefix_hit_rate", "{:.0%}")
    return None


def _tight(window: Figures) -> bool:
    return (window.kv_usage or 0) >= FULL_KV or window.preemptions > 0


def _listed(*parts: str) -> str:
    return ", ".join(filter(None, parts))
