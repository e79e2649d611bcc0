"""Fixtures for testing the gateway as its users meet it.

async def test_something(gateway, engine):
    gw = await gateway(pool(engine, max_concurrency=1), queue={"max_requests": 2})
    assert (await gw.chat("hi")).status == 200
"""

import asyncio
import contextlib
import functools

import pytest
import uvloop

from gateway.config.document import load
from gateway.config.schema import Policy
from tests.gateway.engine import Engine
from tests.gateway.harness import Gateway, pool
from tests.gateway.redis_server import RedisServer


def pytest_asyncio_loop_factories():
    """The loop that the gateway really runs on."""
    return {"uvloop": _new_loop}


def _new_loop():
    def on_error(loop, context):
        loop.default_exception_handler(context)
        if isinstance(context.get("exception"), pytest.fail.Exception):  # uvloop ate the timeout
            for task in asyncio.all_tasks(loop):
                task.cancel()

    loop = uvloop.new_event_loop()
    loop.set_exception_handler(on_error)
    return loop


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path).start()
    yield server
    server.kill()


@pytest.fixture
def state(request):
    """The part of a policy that says where state lives: memory, unless `both_states` is used."""
    if getattr(request, "param", "memory") == "memory":
        return {}
    url = request.getfixturevalue("redis_server").url
    return {"redis": {"url": url, "timeout": "20s"}}  # a busy machine is not an outage


@pytest.fixture
async def new_engine():
    """Starts mock engines."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(**options):
            engine = await Engine(**options).start()
            stack.push_async_callback(engine.kill)
            return engine

        yield start


@pytest.fixture
async def engine(new_engine):
    return await new_engine()


@pytest.fixture
async def engines(engine, new_engine):
    return engine, await new_engine()


@pytest.fixture
async def gateway(state, new_engine):
    """Starts gateways, and checks at the end that each holds nothing.

    It takes the lone pool `m` (or just its engines) and any other sections of a policy, or the
    `path` of a policy file.
    """
    async with contextlib.AsyncExitStack() as stack:
        yield functools.partial(_start, stack, state)


async def _start(stack, state, *lone, path=None, **sections):
    if lone:
        sections["pools"] = {"m": lone[0] if isinstance(lone[0], dict) else pool(*lone)}
    sections["admin"] = {"listen": "127.0.0.1:0"} | sections.get("admin", {})
    settings = {"listen": "127.0.0.1:0", "access_log": False} | state | sections
    gateway = await Gateway(load(path, Policy) if path else settings, path).start()
    stack.push_async_callback(gateway.close)
    return gateway
