"""Tidegate as processes: the policy that a scenario implies, and a Redis to share it on."""

import asyncio
import signal
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from gateway.config.tenants import Coalesce, Tenant
from gateway.config.units import format_duration
from lab.errors import LabError
from lab.fleet.processes import HOST, Child, Processes, free_port, module, program, url_of
from lab.fleet.replicas import MODEL
from lab.scenario.schema import Scenario

type Policy = dict[str, Any]


def api_keys(scenario: Scenario) -> dict[str, str]:
    """Each tenant's key. It begins with the priority, so that a peer can tell classes apart."""
    return {
        member: f"{tenant.priority}-{member}"
        for name, tenant in scenario.tenants.items()
        for member in tenant.members(name)
    }


def policy_for(scenario: Scenario, replicas: Sequence[str], model: str = MODEL) -> Policy:
    """Replicas, tenants, priorities and objectives. No limits: the gateway finds those."""

    def wall(seconds: float) -> str:
        return format_duration(seconds / scenario.speedup)

    keys = api_keys(scenario)
    tenants = {}
    for name, tenant in scenario.tenants.items():
        settings = tenant.model_dump(include={"priority", "weight", "late"}, exclude_none=True)
        if tenant.slo:
            settings["slo"] = {key: wall(value) for key, value in tenant.slo if value}
        for member in tenant.members(name):
            tenants[member] = {"keys": [keys[member]], **settings}
    policy: Policy = {"pools": {model: {"replicas": list(replicas)}}, "tenants": tenants}
    if scenario.speedup != 1:  # the default waits that decide a call's fate keep their meaning
        max_wait, grace = Tenant.model_fields["max_wait"].default, Coalesce().grace
        policy["defaults"] = {"max_wait": wall(max_wait), "coalesce": {"grace": wall(grace)}}
    return policy


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Policy:
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if nested else value
    return result


async def start_redis(processes: Processes) -> Policy:
    """Start a Redis that keeps nothing on disk, and return the policy section that names it."""
    if (server := program("redis-server")) is None:
        raise LabError("several gateways share their state in Redis: install redis-server")
    port = free_port()
    argv = [server, "--bind", HOST, "--port", str(port), "--save", ""]
    child = processes.start("redis", [*argv, "--dir", str(processes.folder)])
    while child.alive:
        try:
            _, writer = await asyncio.open_connection(HOST, port)
        except OSError:
            await asyncio.sleep(0.02)
        else:
            writer.close()
            return {"redis": {"url": f"redis://{HOST}:{port}"}}
    raise child.failure("did not start")


class Gateway:
    child: Child

    def __init__(
        self,
        processes: Processes,
        name: str,
        policy: Policy,
        ports: tuple[int, int] | None = None,
        workers: int = 1,
        env: Mapping[str, str] | None = None,
    ) -> None:
        port, admin_port = ports or (free_port(), free_port())
        self.url, self.admin_url = url_of(port), url_of(admin_port)
        self.file = processes.folder / f"{name}.yaml"
        self._processes, self._name, self._workers, self._env = processes, name, workers, env
        listeners = {"listen": f"{HOST}:{port}", "admin": {"listen": f"{HOST}:{admin_port}"}}
        self._policy = merged(policy, listeners)
        self._reloads = 0
        self._write(self._policy)

    def _write(self, policy: Policy) -> None:
        draft = self.file.with_suffix(".new")
        draft.write_text(yaml.safe_dump(policy, sort_keys=False), encoding="utf-8")
        draft.replace(self.file)

    async def start(self) -> None:
        workers = ["--workers", self._workers] if self._workers > 1 else []
        argv = module("gateway", "serve", "--config", self.file, *workers)
        self.child = self._processes.start(self._name, argv, self._env)
        await self._processes.ready(self.child, f"{self.url}/ready")

    def reload(self) -> str:
        """Swap in a policy that really differs: it has a new tenant, whose key is returned."""
        self._reloads += 1
        idle = f"idle-{self._reloads}"
        self._write(merged(self._policy, {"tenants": {idle: {"keys": [idle]}}}))
        self.child.process.send_signal(signal.SIGHUP)
        return idle

    async def command(self, verb: str, replica: str) -> None:
        """Run `tidegate drain` or `tidegate undrain`, as an operator would."""
        argv = module("gateway", verb, replica, "--admin", self.admin_url)
        child = self._processes.start(verb, argv)
        if await child.exited() != 0:
            raise child.failure("failed")
