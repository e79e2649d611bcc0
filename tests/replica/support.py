"""Ways to run an engine in a test: in virtual time, in this process, or as a process."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from replica.api import Api
from replica.blocks import BlockPool
from replica.engine import Engine, Shedding
from replica.faults import Faults
from replica.scheduler import Scheduler
from replica.server import listening
from replica.sim import SimRunner
from replica.timing import Timing

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def zeros(plan):
    return [[0] * chunk.yields for chunk in plan]


def run_dry(scheduler, step=zeros):
    """Step until there is no work."""
    while plan := scheduler.plan():
        scheduler.commit(plan, step(plan))


def output(sequence):
    return list(sequence.tokens[sequence.prompt_tokens :])


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def events(response):
    """The rest of a stream's data, parsed except for `[DONE]`."""
    lines = [line.removeprefix(b"data: ").strip() async for line in response.content]
    return ["[DONE]" if line == b"[DONE]" else json.loads(line) for line in lines if line]


@dataclass
class Client:
    url: str
    session: aiohttp.ClientSession
    engine: Engine | None = None

    async def post(self, path, **body):
        return await self.session.post(path, json=body)

    async def status(self, path):
        async with self.session.get(path) as response:
            return response.status

    async def answer(self, path, **body):
        response = await self.post(path, **body)
        assert response.status == 200, await response.text()
        return await response.json()

    async def complete(self, prompt, **body):
        return (await self.answer(COMPLETIONS, prompt=prompt, **body))["choices"][0]["text"]

    async def chat(self, *messages, **body):
        answer = await self.answer(CHAT, messages=messages, **body)
        return answer["choices"][0]["message"]["content"]

    async def fault(self, fault, **body):
        await self.answer("/sim/fault", fault=fault, **body)

    async def metrics(self):
        page = await (await self.session.get("/metrics")).text()
        samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
        assert all(sample.name.startswith("tinygpt:") for sample in samples)
        return {sample.name.removeprefix("tinygpt:"): sample.value for sample in samples}


@asynccontextmanager
async def serving(runner=None, pool=None, max_seqs=256, shedding=None, scheduler=None, **options):
    """An engine on a real socket; by default the timing model with no delays."""
    runner = runner or SimRunner(Timing(0, 0, 0), context=4096)
    scheduler = scheduler or Scheduler(pool or BlockPool(1024), max_seqs)
    engine = Engine(scheduler, runner, shedding or Shedding())
    app = Api(engine, "test-model", **options).app()
    if isinstance(runner, SimRunner):
        Faults(engine, runner).install(app)
    async with listening(app, "127.0.0.1", 0) as url, aiohttp.ClientSession(url) as session:
        yield Client(url, session, engine)


async def spawn(*arguments, without=()):
    """The real command, in a Python where the packages in `without` cannot be imported."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({without!r}))"
    code = f"{hide}; from replica.cli import main; main()"
    return await asyncio.create_subprocess_exec(
        sys.executable, "-c", code, "--port", "0", *arguments, stderr=asyncio.subprocess.PIPE
    )


@asynccontextmanager
async def process(*arguments, without=()):
    child = await spawn(*arguments, without=without)
    try:
        line = (await child.stderr.readline()).decode()
        assert "listening on" in line, line
        url = line.split()[-1]
        async with aiohttp.ClientSession(url) as session:
            yield child, Client(url, session)
    finally:
        if child.returncode is None:
            child.kill()
        await child.communicate()
