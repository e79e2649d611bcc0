"""Real engines behind a real gateway. `make test-engines` installs them and runs this folder.

vLLM takes most of a minute to start, so the tests share its chat servers. One that a test has
stopped is replaced when it is next needed; such tests are in the file that runs last.
"""

import asyncio
import contextlib
import os

import pytest

from lab.fleet.processes import Processes, program
from tests.engines.sdks import Sdks
from tests.engines.vllm import CHAT_MODEL, KEY, Vllm, chat_options, write_tokenizer
from tests.gateway.conftest import (  # noqa: F401
    gateway,
    new_engine,
    pytest_asyncio_loop_factories,
    state,
)
from tests.gateway.harness import pool, tenants


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(300, func_only=True))  # a start has a limit of its own
    # The OpenAI SDK calls text completions deprecated.
    item.add_marker(pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"))


class Launcher:
    """Starts engines that outlive a test's event loop, but never the test run."""

    def __init__(self, runner, processes):
        self._runner, self.processes = runner, processes
        self._chat = []

    def find(self, name):
        if not (command := program(name)):
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up(f"{name} is not installed: run `make engines`")
        return command

    def wait_for(self, servers):
        for server in servers:
            self._runner.run(self.processes.ready(server.child, f"{server.url}/health"))
        return servers

    def start_vllm(self, model, options):
        return Vllm(self.processes, self.find("vllm"), model, options)

    def chat_servers(self, count):
        self._chat = [server for server in self._chat if server.child.alive]
        while len(self._chat) < count:
            self.find("vllm")  # before anything is downloaded
            tokenizer = self.processes.folder / "tokenizer"
            if not tokenizer.exists():
                write_tokenizer(tokenizer)
            self._chat.append(self.start_vllm(CHAT_MODEL, chat_options(tokenizer)))
        return self.wait_for(self._chat[:count])


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    """The engines' logs are in pytest's temporary folder, under `engines0`."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        stack = contextlib.AsyncExitStack()
        processes = Processes(tmp_path_factory.mktemp("engines"))
        yield Launcher(runner, runner.run(stack.enter_async_context(processes)))
        runner.run(stack.aclose())


@pytest.fixture
def vllm(launcher):
    return launcher.chat_servers(1)[0]


@pytest.fixture
def vllms(launcher):
    return launcher.chat_servers(2)


@pytest.fixture
async def connect(gateway):  # noqa: F811
    """Makes the official SDKs' clients. They close before their gateway does."""
    async with contextlib.AsyncExitStack() as stack:

        def to(server, key="app"):
            return stack.push_async_exit(Sdks(server.url, key))

        yield to


@pytest.fixture
def front(gateway, connect):  # noqa: F811
    """Starts a gateway in front of some engines, and returns it with the tenant `app`'s SDKs."""

    async def start(*engines, max_concurrency=None, **sections):
        # A busy machine is not a hung replica.
        health = {"timeout": "30s"}
        replicas = pool(*engines, api_key=KEY, health=health, max_concurrency=max_concurrency)
        usual = {"tenants": tenants(app={}, other={}), "timeouts": {"stall": "2m"}}
        gw = await gateway(replicas, **usual | sections)
        return gw, connect(gw)

    return start
