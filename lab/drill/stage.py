"""What a drill runs against: replicas, what stands in front of them, and where attempts go."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from random import Random

import aiohttp

from lab.errors import LabError
from lab.fleet.gateways import Gateway, api_keys, merged, policy_for, start_redis
from lab.fleet.metrics import read_metrics
from lab.fleet.peers import KEY_VARIABLE, Backends, start_peer
from lab.fleet.processes import Child, Processes
from lab.fleet.replicas import Replica
from lab.fleet.supply import Engines
from lab.load.client import Hints, bearer
from lab.load.discover import prompts_for
from lab.load.prompts import Prompts
from lab.scenario.call import Call
from lab.scenario.schema import Arm, Scenario
from lab.scenario.variants import engines
from lab.tasks import together

_VLLM_PRIORITIES = {"high": 0, "normal": 1, "low": 2}  # lower goes first


@dataclass(frozen=True)
class Target:
    """A gateway that somebody else runs."""

    url: str
    model: str
    keys: Mapping[str, str]  # by the scenario's tenant names
    engines: Sequence[str]  # its replicas, where their metrics can be reached


@dataclass
class Stage:
    prompts: Prompts
    headers: dict[str, dict[str, str]]  # by tenant
    engines: Sequence[str]
    front_urls: list[str] = field(default_factory=list)  # those that are in rotation
    replicas: Sequence[Replica] = ()
    gateways: Sequence[Gateway] = ()
    peer: Child | None = None
    hints: Hints = field(default_factory=Hints)
    standby: int = 0  # so many of the engines, the last, are to get no call yet

    def __post_init__(self) -> None:
        self._rng, self._turn = Random(0), count()

    @property
    def fronts(self) -> list[Child]:
        return [self.peer] if self.peer else [gateway.child for gateway in self.gateways]

    @property
    def standing_by(self) -> Sequence[str]:
        return self.engines[len(self.engines) - self.standby :]

    def route(self, call: Call) -> str:
        """A random front, as a load balancer would pick; without one, each replica in turn."""
        if self.front_urls and not call.bypass:
            return self._rng.choice(self.front_urls)
        return self.engines[next(self._turn) % (len(self.engines) - self.standby)]

    async def tell_gateways(self, verb: str, urls: Sequence[str]) -> None:
        """A drain holds for all gateways, so one is told. A peer is told nothing."""
        await together(gateway.command(verb, url) for gateway in self.gateways[:1] for url in urls)

    async def call_up_standby(self) -> None:
        urls, self.standby = self.standing_by, 0
        await self.tell_gateways("undrain", urls)


async def stage_at(processes: Processes, scenario: Scenario, target: Target) -> Stage:
    """A wrong address is refused here, or it would pass for lost calls or for no waste."""
    try:
        async with processes.http.get(f"{target.url}/v1/models", allow_redirects=False):
            pass  # any answer will do, a 401 too
    except (aiohttp.ClientError, TimeoutError) as error:
        raise LabError(f"cannot reach {target.url}: {str(error) or 'timed out'}") from None
    for url in target.engines:
        if not read_metrics(await processes.get(f"{url}/metrics") or b""):
            raise LabError(f"--engine {url} serves no metrics")
    headers = {
        member: bearer(target.keys.get(name))
        for name, tenant in scenario.tenants.items()
        for member in tenant.members(name)
    }
    prompts = Prompts(target.model, False, scenario.bytes_per_token or 1)
    if scenario.fleet.engine.server == "vllm" and not scenario.bytes_per_token:
        prompts = await prompts_for(
            target.url, target.model, next(iter(target.keys.values()), None)
        )
    return Stage(prompts, headers, target.engines, [target.url])


async def start_stage(processes: Processes, scenario: Scenario, arm: Arm, fleet: Engines) -> Stage:
    keys = api_keys(scenario)
    stage = Stage(
        fleet.prompts,
        {tenant: bearer(key) for tenant, key in keys.items()},
        fleet.urls,
        replicas=fleet.replicas,
        standby=scenario.fleet.standby,
    )
    if fleet.key and arm.via not in ("tidegate", "haproxy"):  # those two tell tenants by their keys
        stage.headers = {tenant: bearer(fleet.key) for tenant in keys}
    if arm.via == "tidegate":
        stage.gateways = await _start_gateways(processes, scenario, arm, fleet)
        stage.front_urls = [gateway.url for gateway in stage.gateways]
        await stage.tell_gateways("drain", stage.standing_by)
    elif arm.via != "direct":
        backends = Backends(
            fleet.urls, fleet.prompts.model, fleet.key, stage.standby, scenario.speedup
        )
        stage.peer, url, stage.hints = await start_peer(processes, arm, backends)
        stage.front_urls = [url]
    if fleet.key:
        fronts = stage.hints.headers
        stage.hints = replace(
            stage.hints, headers=lambda call: bearer(fleet.key) if call.bypass else fronts(call)
        )
    if any(engine.scheduling_policy == "priority" for engine in engines(scenario.fleet)):
        others = stage.hints.fields
        stage.hints = replace(
            stage.hints,
            fields=lambda call: {**others(call), "priority": _VLLM_PRIORITIES[call.priority]},
        )
    return stage


async def _start_gateways(
    processes: Processes, scenario: Scenario, arm: Arm, fleet: Engines
) -> list[Gateway]:
    model = fleet.prompts.model
    policy = policy_for(scenario, fleet.urls, model)
    if fleet.key:
        policy["pools"][model]["api_key"] = f"${{{KEY_VARIABLE}}}"
    if scenario.gateways > 1:
        policy |= await start_redis(processes)
    policy, env = merged(policy, arm.policy), {KEY_VARIABLE: fleet.key or ""}
    gateways = [
        Gateway(processes, f"gateway-{n}", policy, env=env) for n in range(scenario.gateways)
    ]
    await together(gateway.start() for gateway in gateways)
    return gateways
