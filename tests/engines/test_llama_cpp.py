"""A real `llama-server` behind the gateway with TinyGPT's weights."""

import asyncio
import contextlib
import subprocess

import openai
import pytest

from lab.bench.rig import program
from lab.fleet.processes import HOST, free_port, url_of
from tests.engines.observed import charged, logged, replica_shows
from tests.engines.sdks import every_api, streamed_or_not
from tests.gateway.harness import CHAT, chat, pool, tenants
from tests.gateway.waiting import until

COMPLETIONS = "/v1/completions"
SLOTS = 2
GREEDY = {"temperature": 0, "cache_prompt": False}
COUNTED = GREEDY | {"stream": True, "stream_options": {"include_usage": True}}


class Wire:
    """A way to the server that can hold its replies, or break a stream after so many events."""

    def __init__(self, port, breaks):
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.calls = 0
        self._port, self._breaks = port, breaks

    async def start(self):
        self.server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        return self

    async def _connect(self, requests, client):
        with contextlib.suppress(OSError), contextlib.closing(client):
            replies, server = await asyncio.open_connection("127.0.0.1", self._port)
            in_call, events = False, 0

            async def ask():
                nonlocal in_call, events
                with contextlib.suppress(OSError), contextlib.closing(server):
                    while data := await requests.read(2**16):
                        if data.startswith((b"GET /", b"POST /")):
                            in_call, events = data.startswith(b"POST /v1/"), 0
                            self.calls += in_call
                        server.write(data)

            asking = asyncio.create_task(ask())
            while data := await replies.read(2**16):
                if in_call:
                    await self.flowing.wait()
                if in_call and self._breaks:
                    *whole, _ = data.split(b"\n\n", self._breaks[0] - events)
                    if (events := events + len(whole)) == self._breaks[0]:
                        client.write(b"\n\n".join([*whole, b""]))
                        self._breaks.pop()
                        break
                client.write(data)
            asking.cancel()


class Llama:
    def __init__(self, launcher, weights, *options):
        self.port = free_port()
        self.url = url_of(self.port)
        argv = [launcher.find("llama-server"), "--host", HOST, "--port", str(self.port)]
        argv += ["-m", weights, "--alias", "m", "-t", "1", "-np", str(SLOTS), "-c", "1024"]
        self.child = launcher.processes.start(f"llama-{self.port}", [*argv, "--metrics", *options])
        launcher.wait_for([self])


@pytest.fixture(scope="module")
def weights(launcher):
    launcher.find("llama-server")
    path = launcher.processes.folder / "tinygpt.gguf"
    subprocess.run(program("to_gguf", path), check=True)
    return path


@pytest.fixture(scope="module")
def llama(launcher, weights):
    server = Llama(launcher, weights)
    yield server
    server.child.kill()


@pytest.fixture
def embedder(launcher, weights):
    server = Llama(launcher, weights, "--embeddings", "--pooling", "mean")
    yield server
    server.child.kill()


@pytest.fixture
def breaks():
    """After how many events to break each of the next streams."""
    return []


@pytest.fixture
async def wires(llama, breaks):
    wires = [await Wire(llama.port, breaks).start() for _ in range(2)]
    yield wires
    for wire in wires:
        wire.server.close()


async def behind(gateway, *replicas, **sections):
    gw = await gateway(pool(*replicas, health={"failures": 1000}), **sections)
    await until(lambda: all(member.continues for member in gw.core.fleet.members.values()))
    return gw


@every_api
@streamed_or_not
async def test_the_sdks_get_the_usage_that_is_charged(front, connect, llama, api, stream):
    gw, sdks = await front(llama)
    request = {"api": api, "prompt": "hello", "stream": stream, "limit": 5, **GREEDY}
    reply = await sdks.ask(**request)
    assert reply == await connect(llama).ask(**request)
    record = await logged(gw)
    assert (record.outcome, charged(record)) == ("delivered", reply.usage)
    assert len(reply.text) == record.output_tokens == 5  # a token is a character


async def test_a_prompt_that_is_too_long(front, llama):
    _, sdks = await front(llama)
    with pytest.raises(openai.BadRequestError, match="context size"):
        await sdks.ask("chat", "long" * 500, stream=True)


async def test_several_samples(front, llama):
    gw, sdks = await front(llama)
    reply = await sdks.openai.chat.completions.create(**chat(max_tokens=5, n=2, temperature=0))
    assert [len(choice.message.content) for choice in reply.choices] == [5, 5]
    assert (await logged(gw)).output_tokens == reply.usage.completion_tokens


async def test_the_gateway_reads_its_gauges(front, llama):
    gw, _ = await front(llama)
    await replica_shows(gw, llama, engine="llama.cpp", running=0, waiting=0, kv_usage=None)


async def test_embeddings_are_charged(gateway, embedder):
    gw = await behind(gateway, embedder)
    async with openai.AsyncOpenAI(base_url=f"{gw.url}/v1", api_key="k") as sdk:
        reply = await sdk.embeddings.create(model="m", input=["one", "three"])
    assert [len(item.embedding) for item in reply.data] == [256, 256]
    assert (await until(lambda: gw.records))[0].prompt_tokens == reply.usage.prompt_tokens == 8


async def test_a_retry_adopts_its_call(gateway, wires):
    gw = await behind(gateway, wire := wires[0])
    wire.flowing.clear()
    async with openai.AsyncOpenAI(base_url=f"{gw.url}/v1", api_key="k") as sdk:
        impatient = sdk.with_options(timeout=0.3, max_retries=8)
        request = chat(max_tokens=9, temperature=0)
        call = asyncio.create_task(impatient.chat.completions.create(**request))
        await until(lambda: gw.records and wire.calls)
        wire.flowing.set()
        assert (await call).usage.completion_tokens == 9
    await until(lambda: gw.records[-1].outcome == "delivered")
    assert (gw.records[-1].joined, wire.calls) == ("orphan", 1)


async def test_overload_is_refused_and_high_is_served(gateway, llama):
    known = tenants(high={"priority": "high"}, low={"priority": "low"})
    gw = await behind(gateway, llama, tenants=known, queue={"max_requests": 4})
    refusals = []

    async def flood(client):
        while True:
            answer = await gw.chat(str(client), key="low", max_tokens=20, **COUNTED)
            if answer.status != 200:
                refusals.append(answer)
                await asyncio.sleep(0.05)

    clients = [asyncio.create_task(flood(client)) for client in range(40)]
    try:
        await until(lambda: any(refusal.status == 503 for refusal in refusals))
        for _ in range(2):
            assert len((await gw.chat(key="high", max_tokens=5, **COUNTED)).text) == 5
    finally:
        for client in clients:
            client.cancel()
    assert all(refusal.reason and refusal.headers["Retry-After"] for refusal in refusals)


def as_seen(answer):
    choices = [choice for event in answer.events for choice in event["choices"]]
    usage = answer.events[-1]["usage"]
    return {
        "text": answer.text,
        "ids": len({event["id"] for event in answer.events}),
        "finish": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        "usage": [usage[f"{kind}_tokens"] for kind in ("prompt", "completion", "total")],
    }


async def test_a_continued_stream_equals_an_uninterrupted_one(gateway, wires, breaks):
    async def compare(path, request, events):
        gw = await behind(gateway, *wires)
        whole = as_seen(await gw.post(path, request | COUNTED))
        breaks.append(events)
        assert as_seen(await gw.post(path, request | COUNTED)) == whole, (path, request, events)
        assert await gw.metric("failovers_total", kind="continued") == 1
        return whole["text"]

    prompt = {"model": "m", "prompt": "hello"}
    for path, request, preamble in ((CHAT, chat("hello"), 1), (COMPLETIONS, prompt, 0)):
        text = await compare(path, request | {"max_tokens": 40}, preamble + 10)
        await compare(path, request | {"max_tokens": 10}, preamble + 10)  # only the finish is lost
    # llama.cpp has no default limit, where the API has 16 tokens.
    stop = next(character for character in text if character not in text[:25])
    assert await compare(COMPLETIONS, prompt | {"stop": [stop]}, 20) == text.split(stop)[0]
