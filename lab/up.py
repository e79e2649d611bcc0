"""`tidegate-lab up`: a local fleet behind Tidegate, until it is told to stop."""

import asyncio
import json
import shlex
import socket
from pathlib import Path
from typing import Annotated

import yaml
from typer import Option

from lab.errors import LabError
from lab.fleet.gateways import Gateway, Policy, start_redis
from lab.fleet.processes import HOST, Processes
from lab.fleet.replicas import start_replicas
from lab.terminal import plain_console, until_stopped

_STOP_PATIENCE = 5  # seconds for calls in flight after Ctrl-C


def _demo_policy() -> Policy:
    """config/lab.yaml, which a wheel carries inside this package."""
    package = Path(__file__).parent
    places = (package / "lab.yaml", package.parent / "config" / "lab.yaml")
    policy: Policy = yaml.safe_load(next(filter(Path.exists, places)).read_bytes())
    return policy


def _claim(port: int | None, listen: str, option: str) -> int:
    port = port or int(listen.rpartition(":")[2])
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise LabError(f"cannot listen on port {port}: {error.strerror}; set {option}") from None
    return port


def up(
    model: Annotated[str, Option(help="tinygpt, sim, a Hugging Face id or a folder.")] = "tinygpt",
    replicas: Annotated[int | None, Option(min=1, max=64, help="Default: 3.")] = None,
    gateways: Annotated[int, Option(min=1, max=16, help="Above 1 needs redis-server.")] = 1,
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: 8080.")] = None,
    admin_port: Annotated[int | None, Option(min=1, max=65535, help="Default: 8081.")] = None,
) -> None:
    """Start replicas and Tidegate on this machine, until Ctrl-C."""
    until_stopped(_serve(model, replicas, gateways, port, admin_port))


async def _serve(
    model: str, replicas: int | None, gateways: int, port: int | None, admin_port: int | None
) -> None:
    console, policy = plain_console(), _demo_policy()
    port = _claim(port, policy["listen"], "--port")
    admin_port = _claim(admin_port, policy["admin"]["listen"], "--admin-port")
    if port == admin_port:
        raise LabError(f"clients and the dashboard cannot share port {port}; set --admin-port")
    [pool] = policy["pools"].values()
    count = replicas or len(pool["replicas"])
    name = Path(model).name
    console.print(f"Starting {count} replica{'s' * (count > 1)} of {model}...")
    async with Processes() as processes:
        if gateways > 1:
            policy |= await start_redis(processes)
        fleet = await start_replicas(processes, [[f"--model={model}"]] * count, name)
        urls = [replica.url for replica in fleet]
        policy["pools"] = {name: pool | {"replicas": urls}}
        gateway = Gateway(processes, "gateway", policy, (port, admin_port), workers=gateways)
        await gateway.start()
        console.print(_welcome(gateway, policy, name, urls), soft_wrap=True)
        try:
            await gateway.child.exited()
        except asyncio.CancelledError:
            await gateway.child.stop(_STOP_PATIENCE)
            return
        raise gateway.child.failure("stopped")


def _welcome(gateway: Gateway, policy: Policy, model: str, replicas: list[str]) -> str:
    keys = {t["keys"][0]: t.get("priority", "normal") for t in policy["tenants"].values()}
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
    curl = ["curl", f"{gateway.url}/v1/chat/completions"]
    curl += ["-H", f"Authorization: Bearer {next(iter(keys))}"]
    curl += ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
    return f"""
Tidegate is up. Ctrl-C stops everything.

  URL        {gateway.url}/v1
  Dashboard  {gateway.admin_url}/
  Demo keys  {", ".join(f"{key} ({priority})" for key, priority in keys.items())}
  Replicas   {" ".join(replicas)}
  Policy     {gateway.file} (edits apply at once; the logs are beside it)

{shlex.join(curl)}
"""
