"""Values of metrics: plain dictionaries, so that counting costs a look-up and an addition."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

import msgspec
from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.metrics_core import Metric

from gateway.telemetry.families import FAMILIES, Family

Labels = tuple[str, ...]
_Encoded = dict[str, list[tuple[Labels, float]]]


class Samples(defaultdict[Family, defaultdict[Labels, float]]):
    """A histogram has one more label: a bucket's index, or `sum`."""

    def __init__(self) -> None:
        super().__init__(lambda: defaultdict(float))

    def observe(self, family: Family, labels: Labels, value: float) -> None:
        values = self[family]
        values[*labels, str(bisect_left(family.buckets, value))] += 1
        values[*labels, "sum"] += value

    def total(self, family: Family) -> float:
        return sum(self[family].values())

    def snapshot(self) -> "Samples":
        copy = Samples()
        copy.update({family: values.copy() for family, values in self.items()})
        return copy

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(
            {f.name: [(k, float(v)) for k, v in values.items()] for f, values in self.items()}
        )

    def merge(self, encoded: bytes) -> None:
        """Add another worker's, where they add up.

        Where they do not, a counter takes the highest, so that it does not seem to restart when
        another worker is asked. So does a gauge of the process, such as the event loop's lag.
        """
        for name, values in msgspec.msgpack.decode(encoded, type=_Encoded).items():
            family = FAMILIES[name]
            for labels, value in values:
                if family.additive:
                    self[family][labels] += value
                elif family.kind == "counter" or not labels:
                    self[family][labels] = max(self[family][labels], value)

    def render(self) -> bytes:
        """In Prometheus's text format."""
        return generate_latest(self) + generate_latest(PROCESS_COLLECTOR)

    def collect(self) -> Iterator[Metric]:
        for family in FAMILIES.values():
            name, values = family.name, self[family]
            metric = Metric(name.removesuffix("_total"), family.help, family.kind)
            for labels, value in values.items():
                named = dict(zip(family.labels, labels, strict=False))
                if not family.buckets:
                    metric.add_sample(name, named, value)
                elif labels[-1] == "sum":
                    count = 0.0
                    for index, bound in enumerate([*map(str, map(float, family.buckets)), "+Inf"]):
                        count += values.get((*labels[:-1], str(index)), 0)
                        metric.add_sample(f"{name}_bucket", named | {"le": bound}, count)
                    metric.add_sample(f"{name}_count", named, count)
                    metric.add_sample(f"{name}_sum", named, value)
            yield metric
