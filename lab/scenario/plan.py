"""The calls of a drill, all decided before it starts.

A plan depends on the scenario, the seed and the capacity, never on a reply: the load is open
loop, and every arm gets the same calls at the same times.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, islice, takewhile
from pathlib import Path
from random import Random

from lab.errors import LabError
from lab.scenario.schema import Phase, RetryBudget, Scenario, Shape, Tenant
from lab.scenario.trace import read_trace

MAX_CALLS = 1_000_000  # a plan and its records are held in memory, about a kilobyte a call
_TRACED = Shape.model_validate({"prompt": 1, "output": 1})  # each row has lengths of its own


@dataclass(slots=True)
class Call:
    id: str  # opens the prompt, so that no two calls share a prefix by accident
    prompt: int  # tokens new in this call
    output: int
    at: float = 0
    phase: str = ""
    group: str = ""  # the scenario's tenant...
    tenant: str = ""  # ...and which of its `count` this is
    shape: str = ""
    max_tokens: int | None = None
    shared_prefix: int = 0
    previous: Call | None = None  # the conversation's last turn
    stream: bool = True
    timeout: float = 600
    attempts: int = 1
    backoff: float = 0
    retry_budget: RetryBudget | None = None
    key: str | None = None
    bypass: bool = False
    disconnect_after: float | None = None

    @property
    def context(self) -> int:
        """Tokens before the new prompt: those that another call may have left in a cache."""
        return self.previous.size if self.previous else self.shared_prefix

    @property
    def size(self) -> int:
        return self.context + self.prompt + self.output


@dataclass(frozen=True)
class Plan:
    calls: list[Call]
    phases: list[tuple[str, float, float]]  # name, start, end

    @property
    def duration(self) -> float:
        return self.phases[-1][2]


def members(name: str, tenant: Tenant) -> list[str]:
    """The gateway's tenants that one entry of the scenario stands for."""
    return [name] if tenant.count == 1 else [f"{name}-{n}" for n in range(1, tenant.count + 1)]


class Traffic:
    """Draws calls. `salt` changes their text and keys and nothing else."""

    def __init__(self, scenario: Scenario, seed: int, salt: str = "") -> None:
        self._scenario = scenario
        self._rng = Random(seed)
        self._ids = Random(f"{seed}{salt}")
        self._salt = salt
        self._groups = list(scenario.tenants)
        self._shares = list(accumulate(tenant.share for tenant in scenario.tenants.values()))
        self._members = {name: members(name, tenant) for name, tenant in scenario.tenants.items()}
        self._keys: Counter[str] = Counter()
        self._conversations: dict[tuple[str, str], list[tuple[Call, int]]] = defaultdict(list)

    def plan(self, capacities: Mapping[int, float]) -> Plan:
        """`capacities` has calls per second for each phase that gives a `load`, by position."""
        calls: list[Call] = []
        phases = []
        start = 0.0
        for index, phase in enumerate(self._scenario.phases):
            room = MAX_CALLS - len(calls)
            if phase.trace:
                new = list(islice(self._replayed(phase, Path(phase.trace)), room + 1))
                if not new:
                    raise LabError(f"{phase.trace}: no calls to replay")
                count = len(new)
            else:
                rate = phase.load * capacities[index] if phase.load else phase.rate or 0
                count = phase.calls or max(1, round(rate * phase.duration))
            if count > room:
                raise LabError(f"phase '{phase.name}' takes the drill past {MAX_CALLS:,} calls")
            if not phase.trace:
                # Poisson arrivals, given their number: seeds differ in timing, not in load.
                times = sorted(self._rng.uniform(0, phase.duration) for _ in range(count))
                new = [self.draw(phase, at) for at in times]
            end = start + (phase.duration or new[-1].at)
            for call in new:
                call.at += start
            calls += new
            phases.append((phase.name, start, end))
            start = end
        return Plan(calls, phases)

    def _replayed(self, phase: Phase, path: Path) -> Iterator[Call]:
        end = phase.duration * phase.speed
        for row in takewhile(lambda row: not end or row.at <= end, read_trace(path)):
            call = self._call(phase, row.at / phase.speed, self._group(), "trace", _TRACED)
            call.prompt, call.output = row.prompt, row.output
            yield call

    def draw(self, phase: Phase, at: float = 0) -> Call:
        group, shapes = self._group(), self._scenario.shapes
        mix = self._scenario.tenants[group].mix or phase.mix or dict.fromkeys(shapes, 1.0)
        [name] = self._rng.choices(list(mix), list(mix.values()))
        return self._call(phase, at, group, name, shapes[name])

    def _group(self) -> str:
        return self._rng.choices(self._groups, cum_weights=self._shares)[0]

    def _call(self, phase: Phase, at: float, group: str, name: str, shape: Shape) -> Call:
        rng, client = self._rng, self._scenario.tenants[group].client
        # Every draw is made whatever the client's settings, which differ between arms.
        streams, keyed, bypasses, disconnects, soon, patience = [rng.random() for _ in range(6)]
        call = Call(
            id=f"{self._ids.getrandbits(48):012x}",
            prompt=shape.prompt.draw(rng),
            output=shape.output.draw(rng),
            at=at,
            phase=phase.name,
            group=group,
            tenant=rng.choice(self._members[group]),
            shape=name,
            max_tokens=shape.max_tokens,
            shared_prefix=shape.shared_prefix,
            stream=streams < client.stream,
            timeout=client.timeout[int(patience * len(client.timeout))],
            attempts=client.attempts,
            backoff=client.backoff,
            retry_budget=client.retry_budget,
            bypass=bypasses < client.bypass,
        )
        call.output = min(call.output, shape.max_tokens or call.output)
        if shape.turns > 1:
            self._converse(call, shape)
        if keyed < client.idempotency_keys:
            # Tenants use the same keys, so a gateway that mixes them up gives a wrong reply.
            self._keys[call.tenant] += 1
            call.key = f"call{self._salt}-{self._keys[call.tenant]}"
        if disconnects < client.disconnects:
            call.disconnect_after = soon * client.disconnect_within
        return call

    def _converse(self, call: Call, shape: Shape) -> None:
        """Make `call` the next turn of a conversation that has been quiet for long, or a first."""
        waiting = self._conversations[call.group, call.shape]
        turn = 1
        if len(waiting) >= shape.conversations:
            previous, turns = waiting.pop(self._rng.randrange((len(waiting) + 1) // 2))
            if turns < shape.turns:
                call.previous, call.tenant, turn = previous, previous.tenant, turns + 1
        else:  # the first conversations are of unequal length, so that they do not end together
            turn = self._rng.randint(1, shape.turns)
        waiting.append((call, turn))
