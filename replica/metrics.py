"""`/metrics`: read from the scheduler at each scrape, so that a step pays nothing for them.

A series that has the name of one of vLLM's also has its meaning.
"""

from collections.abc import Iterator
from enum import StrEnum

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from replica.engine import Engine
from replica.sim import SimRunner

type Series = tuple[str, str, float]  # name, meaning, value


class Detail(StrEnum):
    """Which gauges are shown, to imitate other engines. Counters are always shown."""

    FULL = "full"
    USAGE = "usage"  # no KV capacity
    QUEUE = "queue"  # only waiting and running
    NONE = "none"
    VLLM = "vllm"  # everything, with vLLM's prefix and labels


class Metrics(Collector):
    def __init__(self, engine: Engine, model: str, detail: Detail) -> None:
        self._scheduler = engine.scheduler
        self._runner = engine.runner
        self._detail = detail
        self._prefix = "vllm:" if detail is Detail.VLLM else "tinygpt:"
        self._labels = {"engine": "0", "model_name": model} if detail is Detail.VLLM else {}

    def collect(self) -> Iterator[Metric]:
        for series in self._gauges():
            yield self._family(GaugeMetricFamily, series, self._labels)
        for series in self._counters():
            yield self._family(CounterMetricFamily, series, self._labels)
        if self._detail is Detail.VLLM:
            info = "cache_config_info", "The KV cache's settings.", 1
            yield self._family(GaugeMetricFamily, info, self._cache_config())

    def _family(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        of: Series,
        labels: dict[str, str],
    ) -> Metric:
        name, meaning, value = of
        family = kind(self._prefix + name, meaning, labels=list(labels))
        family.add_metric(list(labels.values()), value)
        return family

    def _gauges(self) -> Iterator[Series]:
        scheduler, pool = self._scheduler, self._scheduler.pool
        if self._detail is not Detail.NONE:
            yield "num_requests_waiting", "Sequences not in the batch.", len(scheduler.waiting)
            yield "num_requests_running", "Sequences in the batch.", len(scheduler.running)
        if self._detail not in (Detail.NONE, Detail.QUEUE):
            yield "kv_cache_usage_perc", "Share of KV blocks held, from 0 to 1.", pool.usage
        if self._detail is Detail.FULL:
            yield "kv_cache_capacity_tokens", "Size of the KV cache.", pool.capacity_tokens

    def _counters(self) -> Iterator[Series]:
        count = self._scheduler.counters
        yield "executions", "Requests accepted.", count.executions
        yield "num_preemptions", "Sequences evicted for lack of KV.", count.preemptions
        yield "prompt_tokens", "Tokens of prompts that got a first token.", count.prompt_tokens
        yield "prompt_tokens_cached", "The cache hits among those.", count.prompt_tokens_cached
        yield "prompt_tokens_computed", "Prefilled or recomputed.", count.prompt_tokens_computed
        yield "generation_tokens", "Tokens generated.", count.generation_tokens
        yield "prefix_cache_queries", "Prompt tokens looked up.", count.prefix_cache_queries
        yield "prefix_cache_hits", "Prompt tokens found in the cache.", count.prefix_cache_hits
        if isinstance(self._runner, SimRunner):
            slip = self._runner.schedule.slip
            yield "schedule_slip_seconds", "Delay that the timing model did not make up.", slip

    def _cache_config(self) -> dict[str, str]:
        pool = self._scheduler.pool
        return {
            "block_size": str(pool.block_size),
            "enable_prefix_caching": str(pool.prefix_cache),
            "engine": "0",
            "kv_cache_size_tokens": str(pool.capacity_tokens),
            "num_gpu_blocks": str(pool.blocks),
        }
