"""The lab's client beside the real SDK, both against a server that follows a script."""

import asyncio
from contextlib import suppress

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from lab.load.client import Client, bearer
from lab.load.loops import open_loop
from lab.load.prompts import Prompts
from lab.load.retries import pause_before_retry
from lab.scenario.call import Call
from lab.scenario.schema import RetryBudget
from tests.lab.load.test_replies import delta, stream

SOON = {"retry-after-ms": "1"}
WHOLE = {"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]}


@pytest.fixture
async def serve():
    servers = []

    async def start(handler):
        app = web.Application()
        app.router.add_post("/v1/chat/completions", handler)
        servers.append(TestServer(app))
        await servers[-1].start_server()
        url = str(servers[-1].make_url(""))
        return url, Client(lambda _: url, {"": bearer("k")}, Prompts("m", scripted=False))

    yield start
    for server in servers:
        await server.close()


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ([(503, SOON), (429, SOON), (200, {})], "delivered"),
        ([(408, SOON), (409, SOON), (503, SOON)], "refused"),
        ([(400, SOON)], "error"),
        ([(400, SOON | {"x-should-retry": "true"}), (200, {})], "delivered"),
        ([(503, {"x-should-retry": "false"})], "refused"),
        ([(503, {"retry-after": "121"})], "refused"),
    ],
)
async def test_it_makes_the_attempts_that_the_sdk_makes(script, outcome, serve):
    seen = []

    async def handler(request):
        count, timeout = (
            request.headers[f"x-stainless-{h}"] for h in ("retry-count", "read-timeout")
        )
        seen.append((count, float(timeout), request.headers["authorization"]))
        status, headers = script[int(count)]
        return web.json_response(WHOLE, status=status, headers=headers)

    url, client = await serve(handler)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k", timeout=30.5) as sdk:
        with suppress(openai.APIStatusError):
            await sdk.chat.completions.create(model="m", messages=[])
    async with client:
        record = await client.make(Call("a", 20, 2, stream=False, timeout=30.5, attempts=3))
    assert (record.outcome, record.attempts) == (outcome, len(script))
    assert seen[len(script) :] == seen[: len(script)]


@pytest.mark.parametrize(
    ("headers", "retries", "chance", "pause"),
    [
        ({}, 0, 0, 0.5),
        ({}, 2, 1, 1.5),
        ({}, 9, 0, 8),
        ({"retry-after": "0"}, 0, 0, 0.5),
        ({"retry-after": "2.5"}, 0, 1, 2.5),
        ({"retry-after": "2", "retry-after-ms": "1250"}, 0, 1, 1.25),
    ],
)
def test_pauses(headers, retries, chance, pause):
    assert pause_before_retry(503, headers, retries, 0.5, chance) == pause


@pytest.mark.parametrize(("hint", "pause"), [("2", 20), ("30", 60), ("100", 100)])
def test_a_hint_is_in_wall_clock_seconds(hint, pause):
    assert pause_before_retry(503, {"retry-after": hint}, 0, 0.5, 0, speedup=10) == pause


async def test_silence_is_a_timeout_and_is_retried(serve):
    async def handler(request):
        await asyncio.Event().wait()

    _, client = await serve(handler)
    async with client:
        record = await client.make(Call("a", 20, 2, timeout=0.02, attempts=2))
    assert [failure.outcome for failure in record.failures] == ["timeout", "timeout"]


async def test_a_broken_stream_is_not_retried(serve):
    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(stream(delta("h")))
        request.transport.close()
        return response

    _, client = await serve(handler)
    async with client:
        record = await client.make(Call("a", 20, 2, attempts=3))
    assert [failure.reason for failure in record.failures] == ["broken stream"]


async def test_the_open_loop_waits_for_no_reply(serve):
    everyone, records = asyncio.Barrier(150), []

    async def handler(request):
        await everyone.wait()
        return web.json_response(WHOLE)

    _, client = await serve(handler)
    async with client:
        await open_loop(client, [Call("a", 20, 2, stream=False)] * 150, records.append)
    assert [record.outcome for record in records] == ["delivered"] * 150


async def test_a_tenants_calls_share_a_retry_budget(serve):
    async def handler(request):
        return web.Response(status=503, headers=SOON)

    budget = RetryBudget(share=0, window="1h", floor=3)
    _, client = await serve(handler)
    async with client:
        calls = [Call("a", 20, 2, tenant=name, attempts=3, retry_budget=budget) for name in "aaab"]
        assert [(await client.make(call)).attempts for call in calls] == [3, 2, 1, 3]
