"""Drawing calls from a scenario's tenants and shapes."""

from collections import Counter, defaultdict
from random import Random

from lab.scenario.call import Call, Passage
from lab.scenario.schema import Mix, Scenario, Shape

_TRACED = Shape.model_validate({"prompt": 1, "output": 1})  # a trace has lengths of its own


class CallSource:
    """`salt` changes the calls' text and keys, and nothing else."""

    def __init__(self, scenario: Scenario, seed: int | str, salt: str = "") -> None:
        self.rng = Random(seed)
        self._scenario = scenario
        self._ids = Random(f"{seed}{salt}")
        self._salt = salt
        self._members = {name: tenant.members(name) for name, tenant in scenario.tenants.items()}
        self._keys: Counter[str] = Counter()
        self._conversations: dict[tuple[str, str], list[tuple[Call, int]]] = defaultdict(list)

    def draw(self, group: str, mix: Mix | None) -> Call:
        shapes = self._scenario.shapes
        mix = self._scenario.tenants[group].mix or mix or dict.fromkeys(shapes, 1.0)
        [name] = self.rng.choices(list(mix), list(mix.values()))
        return self._call(group, name, shapes[name])

    def traced(self, group: str, history: tuple[Passage, ...], prompt: int, output: int) -> Call:
        call = self._call(group, "trace", _TRACED)
        call.history, call.prompt, call.output = history, prompt, output
        return call

    def _call(self, group: str, name: str, shape: Shape) -> Call:
        rng, tenant = self.rng, self._scenario.tenants[group]
        client = tenant.client
        # Every draw is made whatever the client's settings, which differ between arms.
        streams, keyed, bypasses, disconnects, soon, patience = [rng.random() for _ in range(6)]
        call = Call(
            id=f"{self._ids.getrandbits(48):012x}",
            prompt=shape.prompt.draw(rng),
            output=shape.output.draw(rng),
            group=group,
            tenant=rng.choice(self._members[group]),
            priority=tenant.priority,
            shape=name,
            max_tokens=shape.max_tokens,
            api=shape.api,
            tools=shape.tools,
            sampling=shape.sampling,
            n=client.n if shape.api == "chat" else 1,
            stream=streams < client.stream,
            timeout=client.timeout[int(patience * len(client.timeout))],
            attempts=client.attempts,
            backoff=client.backoff,
            retry_budget=client.retry_budget,
            bypass=bypasses < client.bypass,
        )
        call.output = min(call.output, shape.max_tokens or call.output)
        if shape.shared_prefix:
            call.history = (Passage("system", self._salt + name, shape.shared_prefix),)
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
            previous, turns = waiting.pop(self.rng.randrange((len(waiting) + 1) // 2))
            if turns < shape.turns:
                call.previous, call.tenant, turn = previous, previous.tenant, turns + 1
        else:  # the first conversations are of unequal length, so that they do not end together
            turn = self.rng.randint(1, shape.turns)
        waiting.append((call, turn))
