"""Fleets of gateways: in the test's event loop, or as processes that can be killed."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile

import aiohttp
import psutil
import yaml

from tests.gateway.harness import Gateway
from tests.gateway.waiting import free_port, until

PATIENT = "20s"  # for Redis to answer, so that a busy machine is not taken for an outage


async def united(*gateways):
    """Wait until each has heard from all the others, and has its whole limits."""
    others = len(gateways) - 1
    for core in (gateway.core for gateway in gateways):
        await until(
            lambda core=core: (
                len(core.gossip._peers) == len(core.state.peers) == others
                and core.state.health == "shared"
                and core.scheduler.ledger.share == 1
            )
        )


async def refusals(attempts, count):
    """Wait until so many attempts have been answered, and return their reasons."""
    await until(lambda: sum(attempt.task.done() for attempt in attempts) >= count)
    return [attempt.task.result().reason for attempt in attempts if attempt.task.done()]


async def knows_of_orphans(gateway, count=1):
    peers = gateway.core.gossip._peers
    await until(lambda: sum(len(peer.orphans) for peer in peers.values()) == count)


class Process(Gateway):
    """`tidegate serve`, talked to like the harness's gateway. Each request connects anew."""

    def __init__(self, folder, settings, *options, before="", **streams):
        """`before` is a shell command to run first, such as `ulimit -n 256`."""
        listen, admin = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.url, self.admin_url = f"http://{listen}", f"http://{admin}"
        self.settings = settings | {"listen": listen, "admin": {"listen": admin}}
        self.path, self._log = folder / f"{listen}.yaml", folder / f"{listen}.log"
        self.path.write_text(yaml.safe_dump(self.settings))
        command = [sys.executable, "-m", "gateway", "serve", "--config", self.path, *options]
        command = ["sh", "-c", f'{before}\nexec "$@"', "sh", *command]
        self._temporary = tempfile.TemporaryDirectory()  # a killed supervisor leaves its sockets
        env = os.environ | {"TMPDIR": self._temporary.name}
        with self._log.open("w") as log:
            streams = {"stdout": log, "stderr": subprocess.STDOUT} | streams
            self.process = psutil.Popen(command, env=env, **streams)
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True, limit=0))
        self._attempts = []

    @property
    def log(self):
        return self._log.read_text()

    async def admin(self, path, body=None):
        return await self.request(
            "GET" if body is None else "POST", self.admin_url + path, json=body
        )

    async def serving(self, workers=1):
        def started():
            assert self.process.poll() is None, self.log
            return self.log.count("serving clients") >= workers

        await until(started, seconds=60)

    async def answering(self):
        """As `serving`, for one whose log cannot be read."""

        async def ready():
            with contextlib.suppress(aiohttp.ClientError):
                return (await self.get("/ready")).status == 200

        await until(ready, seconds=60)

    def edit(self, **changes):
        self.settings |= changes
        self.path.with_suffix(".new").write_text(yaml.safe_dump(self.settings))
        self.path.with_suffix(".new").replace(self.path)

    async def ended(self):
        await until(lambda: self.process.poll() is not None, seconds=60)
        return self.process.returncode

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children()]:
                process.kill()
        for attempt in self._attempts:
            attempt.task.cancel()
        await asyncio.gather(*(a.task for a in self._attempts), return_exceptions=True)
        await self.http.close()
        await self.ended()
        self._temporary.cleanup()
