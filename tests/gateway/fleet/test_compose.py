"""compose.yaml without Docker: each service's own command, files and health check, as processes.

Only addresses are changed. Each container's ports become free ones on loopback, and a service's
name becomes the list of its containers, as Docker's DNS would have it.
"""

import asyncio
import contextlib
import re
import subprocess
import sys
from pathlib import Path

import aiohttp
import openai
import pytest
import yaml

from gateway.config.document import load
from gateway.config.schema import Policy
from tests.gateway.harness import chat
from tests.gateway.redis_server import require
from tests.gateway.waiting import free_port, until

ROOT = Path(__file__).parents[3]
FILES = ROOT / "config" / "compose"
SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]


class Containers(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.ports = {name: [] for name in SERVICES}
        self.processes = []

    def start(self, name):
        own = {port: free_port() for port in ("6379", "8080", "8081", "9000")}
        folder = self.folder / f"{name}-{len(self.ports[name])}"
        folder.mkdir()

        def local(text):
            text = re.sub(r"server-template gateway \d+ gateway:(\d+)", self._gateways, text)
            text = re.sub(r"(dns\+http|redis)://(\w+):(\d+)", self._urls, text)
            text = re.sub(r"\b(6379|8080|8081|9000)\b", lambda port: str(own[port[0]]), text)
            text = text.replace("    parse-resolv-conf\n", "").replace(" resolvers compose i", " i")
            return text.replace("0.0.0.0", "127.0.0.1").replace("/etc/tidegate", str(folder))

        def command(words):
            ours = Path(sys.executable).with_name(words[0])
            return [ours if ours.exists() else require(words[0]), *map(local, words[1:])]

        for word in SERVICES[name]["command"]:
            if word.startswith("/etc/tidegate/"):
                Path(local(word)).write_text(local((FILES / Path(word).name).read_text()))
        process = self.enter_context(
            subprocess.Popen(command(SERVICES[name]["command"]), cwd=folder)
        )
        self.callback(process.kill)
        self.processes.append(process)
        self.ports[name].append(own)
        return command(SERVICES[name]["healthcheck"]["test"][1:])

    async def healthy(self, check):
        async def passes():
            assert all(process.poll() is None for process in self.processes)
            await asyncio.sleep(0.25)
            return subprocess.run(check, capture_output=True).returncode == 0

        await until(passes, seconds=100)

    def _gateways(self, match):
        ports = [own[match[1]] for own in self.ports["gateway"]]
        return "\n".join(f"server g{port} 127.0.0.1:{port}" for port in ports)

    def _urls(self, match):
        return ", ".join(f"{match[1]}://127.0.0.1:{own[match[3]]}" for own in self.ports[match[2]])


async def test_the_services_make_a_fleet(tmp_path):
    with Containers(tmp_path) as containers:
        names = ["redis", "replica", *["gateway"] * SERVICES["gateway"]["deploy"]["replicas"]]
        for check in [containers.start(name) for name in names]:
            await containers.healthy(check)
        await containers.healthy(containers.start("balancer"))
        ports = containers.ports["balancer"][0]

        url = f"http://127.0.0.1:{ports['8080']}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="demo-agents") as sdk:
            call = chat(model="tinygpt", max_tokens=8, extra_headers={"Idempotency-Key": "k"})
            first, again = [await sdk.chat.completions.create(**call) for _ in range(2)]
        assert first.usage.total_tokens > 2
        assert again == first

        prometheus = yaml.safe_load((FILES / "prometheus.yaml").read_text())
        token = prometheus["scrape_configs"][0]["authorization"]["credentials"]
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as http:

            async def united():
                async with http.get(f"http://127.0.0.1:{ports['8081']}/status") as response:
                    return response.ok and (await response.json())["gateways"] == 2

            await until(united)


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_is_checked_stays_on_loopback_and_has_its_files(name):
    service = SERVICES[name]
    assert service["healthcheck"]["test"]
    assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
    assert all((ROOT / volume.split(":")[0]).exists() for volume in service.get("volumes", ()))
    if "build" in service:
        assert f" AS {service['build']['target']}\n" in (ROOT / "Dockerfile").read_text()


def test_stop_periods_are_long_enough_to_drain():
    def period(name):
        return float(SERVICES[name]["stop_grace_period"].removesuffix("s"))

    shutdown = load(FILES / "policy.yaml", Policy).timeouts.shutdown
    assert period("balancer") >= period("gateway") > shutdown
    command = SERVICES["replica"]["command"]
    assert period("replica") > float(command[command.index("--drain-seconds") + 1])
