"""What a drill runs against: replicas, what stands in front of them, and where attempts go."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from random import Random

import aiohttp

from lab.errors import LabError
from lab.fleet.gateways import Gateway, api_keys, merged, policy_for, start_redis
from lab.fleet.metrics import read_metrics
from lab.fleet.peers import start_peer
from lab.fleet.processes import Child, Processes
from lab.fleet.replicas import MODEL, Replica, arguments, start_replicas
from lab.load.client import bearer
from lab.load.prompts import Prompts
from lab.scenario.plan import Call, members
from lab.scenario.schema import Arm, Scenario
from lab.scenario.variants import engines
from lab.tasks import together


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
    doors: list[str] = field(default_factory=list)  # the fronts that are in rotation
    replicas: Sequence[Replica] = ()
    gateways: Sequence[Gateway] = ()
    peer: Child | None = None

    def __post_init__(self) -> None:
        self._rng, self._turn = Random(0), count()

    @property
    def fronts(self) -> list[Child]:
        return [self.peer] if self.peer else [gateway.child for gateway in self.gateways]

    def route(self, call: Call) -> str:
        """A random front, as a load balancer would pick; without one, each replica in turn."""
        if self.doors and not call.bypass:
            return self._rng.choice(self.doors)
        return self.engines[next(self._turn) % len(self.engines)]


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
        for member in members(name, tenant)
    }
    prompts = Prompts(target.model, False, scenario.bytes_per_token)
    return Stage(prompts, headers, target.engines, [target.url])


async def start_stage(processes: Processes, scenario: Scenario, arm: Arm) -> Stage:
    replicas = await start_replicas(processes, [arguments(e) for e in engines(scenario.fleet)])
    prompts = Prompts(MODEL, scenario.simulated, scenario.bytes_per_token)
    headers = {tenant: bearer(key) for tenant, key in api_keys(scenario).items()}
    stage = Stage(prompts, headers, [r.url for r in replicas], replicas=replicas)
    if arm.via == "tidegate":
        shared = await start_redis(processes) if scenario.gateways > 1 else {}
        policy = merged(policy_for(scenario, stage.engines) | shared, arm.policy)
        stage.gateways = [
            Gateway(processes, f"gateway-{index}", policy) for index in range(scenario.gateways)
        ]
        await together(gateway.start() for gateway in stage.gateways)
        stage.doors = [gateway.url for gateway in stage.gateways]
    elif arm.via != "direct":
        stage.peer, url, wanted = await start_peer(processes, arm, [r.port for r in replicas])
        stage.doors = [url]
        for name, tenant in scenario.tenants.items():
            for member in members(name, tenant):
                headers[member] |= wanted(tenant.priority)
    return stage
