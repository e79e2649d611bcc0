"""A real `llama-server`, if there is one on PATH, behind the gateway with TinyGPT's weights."""

import asyncio
import contextlib
import shutil
import subprocess

import anthropic
import openai
import pytest

from lab.bench.rig import program
from tests.gateway.harness import CHAT, chat, pool, tenants
from tests.gateway.waiting import free_port, until

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")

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
    def __init__(self, weights, *options):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        argv = ["llama-server", "--host", "127.0.0.1", "--port", str(self.port), "--metrics"]
        argv += ["-m", weights, "--alias", "m", "-t", "1", "-np", str(SLOTS), "-c", "1024"]
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen([*argv, *options], stdout=quiet, stderr=quiet)

    def close(self):
        self.process.kill()
        self.process.wait()


async def behind(gateway, *replicas, **sections):
    gw = await gateway(pool(*replicas, health={"failures": 1000}), **sections)
    await until(lambda: all(member.continues for member in gw.core.fleet.members.values()))
    return gw


async def test_llama_cpp_behind_the_gateway(gateway, tmp_path):
    """One test, since writing the weights takes seconds."""
    weights = tmp_path / "tinygpt.gguf"
    await asyncio.to_thread(subprocess.run, program("to_gguf", weights), check=True)
    with contextlib.ExitStack() as stack:
        llama = stack.enter_context(contextlib.closing(Llama(weights)))
        pooling = Llama(weights, "--embeddings", "--pooling", "mean")
        stack.callback(pooling.close)
        breaks = []
        wires = [await Wire(llama.port, breaks).start() for _ in range(2)]
        for wire in wires:
            stack.callback(wire.server.close)
        await the_sdks_get_the_usage_that_is_charged(await behind(gateway, llama))
        await embeddings_are_charged(await behind(gateway, pooling))
        await a_retry_adopts_its_call(await behind(gateway, wires[0]), wires[0])
        await overload_is_refused_and_high_is_served(gateway, llama)
        await a_continued_stream_equals_an_uninterrupted_one(gateway, wires, breaks)


async def the_sdks_get_the_usage_that_is_charged(gw):
    async def charged(usage):
        await gw.shows(running=0)
        record = gw.records[-1]
        prompt = usage.input_tokens + (getattr(usage, "cache_read_input_tokens", 0) or 0)
        assert (record.outcome, record.prompt_tokens) == ("delivered", prompt)
        assert record.output_tokens == usage.output_tokens == 5

    async with openai.AsyncOpenAI(base_url=f"{gw.url}/v1", api_key="k") as sdk:
        request = {"model": "m", "input": "hello", "max_output_tokens": 5, "temperature": 0}
        await charged((await sdk.responses.create(**request)).usage)
        events = [event async for event in await sdk.responses.create(**request, stream=True)]
        await charged(events[-1].response.usage)
        with pytest.raises(openai.BadRequestError, match="context size"):
            await sdk.chat.completions.create(**chat("long" * 500), stream=True)
    async with anthropic.AsyncAnthropic(base_url=gw.url, api_key="k") as sdk:
        request = chat("hello", max_tokens=5, extra_body={"temperature": 0})
        await charged((await sdk.messages.create(**request)).usage)
        async with sdk.messages.stream(**request) as stream:
            message = await stream.get_final_message()
        await charged(message.usage)


async def embeddings_are_charged(gw):
    async with openai.AsyncOpenAI(base_url=f"{gw.url}/v1", api_key="k") as sdk:
        reply = await sdk.embeddings.create(model="m", input=["one", "three"])
    assert [len(item.embedding) for item in reply.data] == [256, 256]
    assert (await until(lambda: gw.records))[0].prompt_tokens == reply.usage.prompt_tokens == 8


async def a_retry_adopts_its_call(gw, wire):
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


async def overload_is_refused_and_high_is_served(gateway, llama):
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


async def a_continued_stream_equals_an_uninterrupted_one(gateway, wires, breaks):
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
