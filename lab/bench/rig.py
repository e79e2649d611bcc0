"""Two cores: one for what is measured, and one for the load, the engines and the lab itself."""

import ctypes
import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil

from lab.errors import LabError
from lab.fleet.gateways import Gateway, Policy, merged
from lab.fleet.metrics import read_metrics
from lab.fleet.peers import Backends, start_peer
from lab.fleet.processes import Child, Processes, free_port, module, url_of
from lab.fleet.replicas import MODEL
from lab.load.client import KEEP_ALIVE
from lab.scenario.call import Call
from lab.scenario.schema import Arm

# Loose enough that a pause of the machine drops no call. Their values do not change their cost.
_OBJECTIVES = {"ttft": "30s", "tpot": "1s"}
_PRIORITIES = ("high", "normal", "low")


def cores() -> tuple[int, int]:
    """The core to measure on, and the one for all the rest."""
    if sys.platform != "linux" or len(allowed := sorted(os.sched_getaffinity(0))) < 2:
        raise LabError("benchmarks pin processes to cores, which needs Linux and two of them")
    return allowed[-1], allowed[0]


def program(name: str, *args: object) -> list[str]:
    return module(f"lab.bench.programs.{name}", *args)


@dataclass(frozen=True)
class Front:
    """A proxy with a stub engine of its own."""

    child: Child
    url: str
    stub: str
    keys: list[str]

    def cpu(self) -> float:
        """Seconds that its whole process tree has used. `/proc` would count only in ticks."""
        if not self.child.alive:
            raise self.child.failure("has exited")
        root, clock, total = psutil.Process(self.child.process.pid), ctypes.c_int(), 0.0
        for process in (root, *root.children(recursive=True)):
            if ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)) == 0:
                total += time.clock_gettime(clock.value)
        return total

    def memory(self) -> int:
        return psutil.Process(self.child.process.pid).memory_info().rss


@dataclass(frozen=True)
class Rig:
    measured: Processes
    others: Processes
    http: aiohttp.ClientSession

    async def peer(self, name: str) -> Front:
        ports, keys = await self._stub(name, 2), ["unchecked"]
        if name == "relay":
            port = free_port()
            child = self.measured.start(name, program("relay", port, *map(url_of, ports)))
            await self.measured.ready(child, f"{url_of(port)}/health")
            return Front(child, url_of(port), url_of(ports[0]), keys)
        backends = Backends(list(map(url_of, ports)))
        peer = await start_peer(self.measured, Arm.model_validate({"via": name}), backends)
        if key := peer.hints.headers(Call("", 1, 1)).get("authorization"):
            keys = [key.removeprefix("Bearer ")]
        return Front(peer.child, peer.url, url_of(ports[0]), keys)

    async def tidegate(
        self, name: str, replicas: int = 2, tenants: int = 3, changes: Policy | None = None
    ) -> tuple[Front, Gateway]:
        """With everything on: keys, priorities, objectives, scraping, and its log in a file."""
        urls = [url_of(port) for port in await self._stub(name, replicas)]
        keys = [f"key-{number}" for number in range(tenants)]
        policy = {
            "pools": {MODEL: {"replicas": urls}},
            "defaults": {"slo": _OBJECTIVES},
            "tenants": {
                f"tenant-{number}": {"keys": [key], "priority": _PRIORITIES[number % 3]}
                for number, key in enumerate(keys)
            },
        }
        gateway = Gateway(self.measured, name, merged(policy, changes or {}))
        await gateway.start()
        return Front(gateway.child, gateway.url, urls[0], keys), gateway

    async def metric(self, gateway: Gateway, name: str) -> float:
        """The sum of a metric's series."""
        if (page := await self.others.get(f"{gateway.admin_url}/metrics")) is None:
            raise gateway.child.failure("did not serve /metrics")
        return read_metrics(page).get(name, 0)

    async def _stub(self, name: str, replicas: int) -> list[int]:
        ports = [free_port() for _ in range(replicas)]
        child = self.others.start(f"{name}-stub", program("stub", *ports))
        await self.others.ready(child, f"{url_of(ports[-1])}/health")
        return ports


@asynccontextmanager
async def fresh_rig(folder: Path) -> AsyncIterator[Rig]:
    measured, other = cores()
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {other})
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE)
    try:
        async with (
            aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http,
            Processes(folder) as others,
            Processes(folder, measured) as pinned,
        ):
            yield Rig(pinned, others, http)
    except aiohttp.ClientError as error:
        raise LabError(f"a request failed: {error}. The logs are in {folder}") from None
    finally:
        os.sched_setaffinity(0, before)
