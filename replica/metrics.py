"""`/metrics`: read from the scheduler at each scrape, so that a step pays nothing for them."""

from collections.abc import Iterator
from enum import StrEnum

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from replica.scheduler import Scheduler


class Detail(StrEnum):
    """Which gauges are shown, to imitate engines that say less. Counters are always shown."""

    FULL = "full"
    USAGE = "usage"  # no KV capacity
    QUEUE = "queue"  # only waiting and running
    NONE = "none"


class Metrics(Collector):
    def __init__(self, scheduler: Scheduler, detail: Detail) -> None:
        self._scheduler = scheduler
        self._detail = detail

    def collect(self) -> Iterator[Metric]:
        for name, meaning, value in self._gauges():
            yield GaugeMetricFamily(f"tinygpt:{name}", meaning, value)
        for name, meaning, value in self._counters():
            yield CounterMetricFamily(f"tinygpt:{name}", meaning, value)

    def _gauges(self) -> Iterator[tuple[str, str, float]]:
        scheduler, pool = self._scheduler, self._scheduler.pool
        if self._detail is not Detail.NONE:
            yield "num_requests_waiting", "Requests not in the batch.", len(scheduler.waiting)
            yield "num_requests_running", "Requests in the batch.", len(scheduler.running)
        if self._detail in (Detail.FULL, Detail.USAGE):
            yield "kv_cache_usage_perc", "Share of KV blocks held, from 0 to 1.", pool.usage
        if self._detail is Detail.FULL:
            yield "kv_cache_capacity_tokens", "Size of the KV cache.", pool.capacity_tokens

    def _counters(self) -> Iterator[tuple[str, str, float]]:
        count = self._scheduler.counters
        yield "executions", "Requests accepted.", count.executions
        yield "num_preemptions", "Sequences evicted for lack of KV.", count.preemptions
        yield "prompt_tokens", "Tokens prefilled or recomputed.", count.prompt_tokens
        yield "generation_tokens", "Tokens generated.", count.generation_tokens
        yield "prefix_cache_queries", "Prompt tokens looked up.", count.prefix_cache_queries
        yield "prefix_cache_hits", "Prompt tokens found in the cache.", count.prefix_cache_hits
