"""Reading the Prometheus page of a replica or a gateway."""

from collections import defaultdict
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families


def read_metrics(page: bytes) -> dict[str, float]:
    """Labels are summed. An engine's prefix is dropped: TinyGPT's names are otherwise vLLM's."""
    values: dict[str, float] = defaultdict(float)
    with suppress(ValueError):
        for family in text_string_to_metric_families(page.decode()):
            for sample in family.samples:
                values[sample.name.rpartition(":")[2]] += sample.value
    return dict(values)
