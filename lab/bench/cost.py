"""CPU time for a call or a chunk: Tidegate beside its peers, and beside itself in other set-ups."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from time import monotonic

from lab.bench.figures import Figures, in_turn
from lab.bench.loads import BATCH, LARGE, SMALL, Calls, Streams
from lab.bench.rig import Front, Rig
from lab.fleet.gateways import start_redis
from lab.tasks import together

ARMS = ("tidegate", "nginx", "vllm-router", "smg", "relay", "litellm")
CASES = {"small": "small call", "large": "100 KB call", "chunk": "streamed chunk"}
VARIANTS = ("refusal", "keyed", "replay", "redis", "replicas", "tenants")
_SETTLE = 0.05  # for work that follows a reply, such as its log line

Load = Calls | Streams


@dataclass(frozen=True)
class Effort:
    seconds: float  # of load, for one sample
    rounds: int


async def against_peers(
    rig: Rig, effort: Effort, cases: Sequence[str], arms: Sequence[str]
) -> Figures:
    async def start(arm: str) -> Front:
        return (await rig.tidegate(arm))[0] if arm == "tidegate" else await rig.peer(arm)

    figures = Figures("CPU microseconds of the proxy", "arm", ["smg"])
    fronts = await together(map(start, arms))
    for case in cases:
        async with AsyncExitStack() as stack:
            loads: dict[str, Load] = {}
            for arm, front in zip(arms, fronts, strict=True):
                if case == "chunk":
                    loads[arm] = streams = await stack.enter_async_context(Streams(rig, front))
                    await streams.open(BATCH)
                else:
                    loads[arm] = Calls(rig, front, LARGE if case == "large" else SMALL)
            await _compare(loads, effort, figures, CASES[case])
    return figures


async def against_itself(rig: Rig, effort: Effort, variants: Sequence[str]) -> Figures:
    figures = Figures("CPU microseconds of Tidegate, for a small call", "case", ["plain"])
    loads = await together(_variant(rig, name) for name in ("plain", *variants))
    await _compare(dict(loads), effort, figures, "call")
    return figures


async def _variant(rig: Rig, name: str) -> tuple[str, Calls]:
    """Each has a gateway of its own, so that none pays for what another left in memory."""
    match name:
        case "refusal":
            quota = {"defaults": {"limits": {"requests_per_minute": 1}}}
            front, _ = await rig.tidegate(name, changes=quota)
            return "refused by a quota", Calls(rig, front, status=429, keys=front.keys[:1])
        case "keyed":
            front, _ = await rig.tidegate(name)
            return "with an idempotency key", Calls(rig, front, idempotency_key="@")
        case "replay":
            front, _ = await rig.tidegate(name)
            return "replayed", Calls(rig, front, opening="again", idempotency_key="again")
        case "redis":
            front, gateway = await rig.tidegate(name, changes=await start_redis(rig.others))
            if await rig.metric(gateway, "tidegate_state_degraded"):
                raise gateway.child.failure("is not using its Redis")
            return "with Redis", Calls(rig, front)
        case "replicas":
            front, _ = await rig.tidegate(name, replicas=100)
            return "100 replicas", Calls(rig, front)
        case "tenants":
            front, _ = await rig.tidegate(name, tenants=1000)
            return "1,000 tenants", Calls(rig, front)
    front, _ = await rig.tidegate(name)
    return name, Calls(rig, front)


async def _compare(
    loads: Mapping[str, Load], effort: Effort, figures: Figures, column: str
) -> None:
    sizes = {row: await _warm(load, effort.seconds) for row, load in loads.items()}
    for row in in_turn(list(loads), effort.rounds):
        load = loads[row]
        before = load.front.cpu()
        done = await load.run(sizes[row])
        await asyncio.sleep(_SETTLE)
        figures.add(row, column, (load.front.cpu() - before) / done * 1e6)


async def _warm(load: Load, seconds: float) -> int:
    """Run ever more of a load, and return how much of it fills so many seconds."""
    size = 1
    await load.run(size)  # the first pays for imports and connections
    while True:
        began = monotonic()
        await load.run(size)
        if (took := monotonic() - began) > seconds / 3:
            return max(1, round(size * seconds / took))
        size *= 3
