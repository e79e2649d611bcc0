"""Values of metrics: plain dictionaries, so that counting costs a look-up and an addition."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from operator import itemgetter

import msgspec
from prometheus_client import PROCESS_COLLECTOR, generate_latest

from gateway.telemetry.families import FAMILIES, Family

type Labels = tuple[str, ...]
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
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

    def keep_only(self, names: Labels, known: Set[object]) -> None:
        """Delete each series whose value of these labels, a tuple if several, is not `known`."""
        for family, values in self.items():
            if set(names) <= set(family.labels):
                value_of = itemgetter(*map(family.labels.index, names))
                if gone := set(map(value_of, values)) - known:
                    for labels in [labels for labels in values if value_of(labels) in gone]:
                        del values[labels]

    def snapshot(self) -> Samples:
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
        """In Prometheus's text format. Its client's encoder is too slow for many tenants."""
        lines = []
        for family in FAMILIES.values():
            lines += [f"# HELP {family.name} {family.help}", f"# TYPE {family.name} {family.kind}"]
            lines += self._histograms(family) if family.buckets else self._values(family)
        return "\n".join([*lines, ""]).encode() + generate_latest(PROCESS_COLLECTOR)

    def _values(self, family: Family) -> Iterator[str]:
        for labels, value in self[family].items():
            named = f"{{{_named(family, labels)}}}" if labels else ""
            yield f"{family.name}{named} {float(value)}"

    def _histograms(self, family: Family) -> Iterator[str]:
        name, values = family.name, self[family]
        bounds = [(str(i), str(float(bound))) for i, bound in enumerate(family.buckets)]
        bounds.append((str(len(bounds)), "+Inf"))
        for (*labels, part), total in values.items():
            if part == "sum":
                named, count = _named(family, labels), 0.0
                for index, bound in bounds:
                    count += values.get((*labels, index), 0)
                    yield f'{name}_bucket{{{named},le="{bound}"}} {count}'
                yield f"{name}_count{{{named}}} {count}"
                yield f"{name}_sum{{{named}}} {total}"


def _named(family: Family, labels: Sequence[str]) -> str:
    pairs = zip(family.labels, labels, strict=True)
    return ",".join([f'{name}="{value.translate(_ESCAPES)}"' for name, value in pairs])
