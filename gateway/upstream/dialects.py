"""The one table of what differs between engines, and the reading of their `/metrics`.

A page is searched for the few series that matter and never parsed whole: vLLM's has over a
thousand lines, and it is read many times a second.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from gateway.policy.load import Load
from gateway.wire.continuation import Manner
from gateway.wire.endpoints import Api

MAX_LINE = 2**14
MAX_SERIES = 1024  # of one name that are read


@dataclass(frozen=True)
class Dialect:
    name: str
    prefix: bytes = b""
    series: dict[str, tuple[bytes, ...]] = field(default_factory=dict)
    """For each field of `Load`, its metric's names after the prefix, newest first."""
    ready_path: str = "/health"
    drops_bad_requests: tuple[Api, ...] = ()
    """APIs on which it finds some requests invalid after its 200, and drops the connection."""
    continues: Manner | None = None
    """How it continues a half-written reply, if it can."""
    tokenize_field: str = "prompt"
    """Where `/tokenize` takes its text."""


_VLLM_SERIES = {
    "kv_usage": (b"kv_cache_usage_perc", b"gpu_cache_usage_perc"),
    "waiting": (b"num_requests_waiting",),
    "running": (b"num_requests_running",),
    "preemptions": (b"num_preemptions_total",),
    "generated": (b"generation_tokens_total",),
    "prefix_queries": (b"prefix_cache_queries_total", b"gpu_prefix_cache_queries_total"),
    "prefix_hits": (b"prefix_cache_hits_total", b"gpu_prefix_cache_hits_total"),
}

GENERIC = Dialect("unknown")
DIALECTS = (
    Dialect(
        "vllm",
        b"vllm:",
        _VLLM_SERIES,
        continues=Manner(templated=True),
        drops_bad_requests=(Api.RESPONSES,),
    ),
    Dialect(
        "tinygpt",
        b"tinygpt:",
        _VLLM_SERIES | {"kv_capacity": (b"kv_cache_capacity_tokens",)},
        ready_path="/ready",
        continues=Manner(),
    ),
    Dialect(
        "sglang",
        b"sglang:",
        {
            "kv_usage": (b"token_usage",),
            "kv_capacity": (b"max_total_num_tokens",),
            "waiting": (b"num_queue_reqs",),
            "running": (b"num_running_reqs",),
            "preemptions": (b"num_retracted_requests_total",),
            "steps": (b"realtime_tokens_total",),  # its other counters move only as a call ends
            "prefix_queries": (b"prompt_tokens_total",),
            "prefix_hits": (b"cached_tokens_total",),
        },
        ready_path="/ready",  # its /health generates a token, which takes up to 20 s
        continues=Manner(),
    ),
    Dialect(
        "llama.cpp",
        b"llamacpp:",
        {
            "kv_usage": (b"kv_cache_usage_ratio",),
            "waiting": (b"requests_deferred",),
            "running": (b"requests_processing",),
            "steps": (b"n_decode_total",),
        },
        continues=Manner(completion_tokens=None, counts_by_timings=True),
        tokenize_field="content",
    ),
)

_SAMPLE = re.compile(rb'(\{(?:[^"}\n]|"(?:[^"\\\n]|\\.)*")*\})?[ \t]+(\S+)')
_SHARD = re.compile(rb'\b(?:tp|pp|moe_ep)_rank="\d+"')
_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')


def recognise(page: bytes) -> Dialect:
    page = b"\n" + page
    return next((dialect for dialect in DIALECTS if b"\n" + dialect.prefix in page), GENERIC)


def read_load(page: bytes, dialect: Dialect | None = None) -> Load:
    dialect = dialect or recognise(page)
    page = b"\n" + page
    figures: dict[str, float] = {}
    for figure, names in dialect.series.items():
        for name in names:
            if values := _values(page, dialect.prefix + name):
                # One series per data-parallel engine: counts add up, shares do not.
                figures[figure] = sum(values) / (len(values) if figure == "kv_usage" else 1)
                break
    if dialect.name == "vllm" and (capacity := _vllm_capacity(page)):
        figures["kv_capacity"] = capacity
    return Load(**figures)


def is_asleep(page: bytes) -> bool:
    """A vLLM that has been put to sleep passes its probe, and holds calls without running them."""
    states = _samples(page, b"vllm:engine_sleep_state")
    awake = [_number(value) for labels, value in states if b'sleep_state="awake"' in labels]
    return bool(awake) and not any(awake)


def _samples(page: bytes, name: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The labels and value of each series of exactly this name. Series of a name are adjacent."""
    needle = b"\n" + name
    at, found = page.find(needle), False
    for _ in range(MAX_SERIES):
        if at < 0:
            return
        if match := _SAMPLE.match(page, at + len(needle), at + MAX_LINE):
            found = True
            yield match[1] or b"", match[2]
        at = page.find(b"\n", at + 1) if found else page.find(needle, at + 1)
        if found and not page.startswith(needle, at):
            return


def _values(page: bytes, name: bytes) -> list[float]:
    samples = list(_samples(page, name))
    # With priority scheduling, SGLang repeats its total once more, split by priority.
    samples = [sample for sample in samples if b'priority=""' in sample[0]] or samples
    # The GPUs that share one of its schedulers may each repeat that scheduler's figure.
    values: dict[bytes, float] = {}
    for labels, text in samples:
        if (number := _number(text)) is not None:
            scheduler = _SHARD.sub(b"", labels)
            values[scheduler] = max(number, values.get(scheduler, 0))
    return list(values.values())


def _vllm_capacity(page: bytes) -> float:
    """With data parallelism, the tokens are each engine's own, but the blocks are their sum."""
    tokens = in_blocks = 0.0
    for text, _ in _samples(page, b"vllm:cache_config_info"):
        labels = {name: _number(value) or 0 for name, value in _LABEL.findall(text)}
        tokens += labels.get(b"kv_cache_size_tokens", 0)
        in_blocks = labels.get(b"num_gpu_blocks", 0) * labels.get(b"block_size", 0)
    return tokens or in_blocks


def _number(text: bytes) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None
