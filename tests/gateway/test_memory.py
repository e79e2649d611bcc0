"""One budget for bytes: the floods of `stress.py`, scaled down, beside a high caller."""

import contextlib
import gzip
import io
import json
import random
import zlib
from compression import zstd

import pytest
from aiohttp import web

from gateway.api.body import SMALL, STEP
from gateway.config.schema import Policy
from tests.gateway.engine import answers, streams
from tests.gateway.fleet.support import refusals
from tests.gateway.harness import CHAT, chat, tenants
from tests.gateway.raw import PLAIN, answered, head, never_reading, sending
from tests.gateway.waiting import until

MiB = 2**20
CLASSES = tenants(high={"priority": "high"}, low={"priority": "low"})
LOW = {"x-api-key": "low"}
CODINGS = {
    "identity": bytes,
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "zstd": zstd.compress,
}


def padded(size):
    return json.dumps(chat(padding="A" * size)).encode()


def post(gw, body, key, coding="identity"):
    headers = PLAIN | {"Content-Encoding": coding}
    return gw.post(CHAT, io.BytesIO(CODINGS[coding](body)), key=key, headers=headers)


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("size", [0, SMALL - len(padded(0)), STEP - len(padded(0)), 3 * STEP + 1])
async def test_an_encoded_body_arrives_as_it_was(gateway, engine, coding, size):
    gw = await gateway(engine)
    noise = json.dumps(chat(random.Random(0).randbytes(size).hex())).encode()
    for body in (padded(size), noise):
        assert (await post(gw, body, None, coding)).status == 200
        assert engine.calls[-1].body == body


@pytest.mark.parametrize("coding", ["gzip", "zstd"])
async def test_a_garbled_or_oversized_encoded_body_is_refused(gateway, engine, coding):
    gw = await gateway(engine, limits={"body": "1MiB"})
    whole = CODINGS[coding](padded(2 * STEP))
    for body in (b"junk", whole[:-1], whole + b"more"):
        answer = await gw.post(CHAT, body, headers={"Content-Encoding": coding})
        assert answer.reason == "invalid_request"
    assert (await post(gw, padded(MiB), None, coding)).reason == "body_too_large"


@pytest.mark.parametrize("coding", ["identity", "gzip"])
async def test_running_bodies_share_the_budget_by_priority(gateway, engine, coding):
    engine.hold_at = 0
    gw = await gateway(engine, tenants=CLASSES, limits={"memory": "10MiB"})
    flood = [post(gw, padded(3 * MiB), "low", coding) for _ in range(10)]
    assert await refusals(flood, 7) == ["memory_full"] * 7
    assert await gw.metric("memory_bytes") <= 10 * MiB
    high = post(gw, padded(3 * MiB), "high", coding)
    assert await refusals(flood, 8) == ["memory_full"] * 8
    engine.release()
    assert (await high).status == 200
    assert [(await attempt).status for attempt in flood].count(200) == 2


@pytest.mark.parametrize(
    ("limit", "reason"), [("uploads", "uploads_full"), ("memory", "memory_full")]
)
async def test_unfinished_uploads_give_way_to_a_higher_class(gateway, engine, limit, reason):
    gw = await gateway(engine, tenants=CLASSES, limits={"body": "1MiB", limit: "2MiB"})
    with contextlib.ExitStack() as stack:
        stalled = []
        for count in (1, 2):
            stalled.append(stack.enter_context(sending(gw.url, head(MiB, LOW) + b"{")))

            async def held(count=count):
                return await gw.metric("upload_bytes") == count * MiB

            await until(held)
        assert (await post(gw, padded(MiB // 2), "high")).status == 200
        assert reason.encode() in await answered(stalled[1])
        assert await gw.metric("upload_bytes") == MiB


EVENT = b'data: {"choices":[{"delta":{"content":"%b"}}]}\n\n' % (b"a" * 2**16)
ENDING = b'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'


@pytest.mark.parametrize("stream", [False, True])
async def test_unread_replies_are_cut_off_for_a_higher_class(gateway, engine, stream):
    engine.script = (
        streams(EVENT * 192, ENDING) if stream else answers(200, {"text": "a" * 12 * MiB})
    )
    gw = await gateway(engine, tenants=CLASSES, limits={"memory": "15MiB"})
    with never_reading(gw, LOW, stream=stream) as client:
        assert b"200" in await answered(client)
        await gw.shows(running=0)
        assert await gw.metric("memory_bytes") > 4 * MiB
        engine.script = answers(200, {"text": "a" * 12 * MiB})
        assert len((await gw.chat(key="high")).json["text"]) == 12 * MiB
    [low] = [record for record in gw.records if record.tenant == "low"]
    assert (low.outcome, low.reason) == ("failed", "memory_full")


async def test_kept_answers_make_room_for_their_tenants_calls(gateway, engine):
    engine.script = answers(200, {"text": "a" * MiB})
    gw = await gateway(engine, limits={"memory": "4MiB"})
    for key in "abcdef":
        assert (await gw.chat(idempotency=key)).status == 200
    assert [(await gw.chat(idempotency=key)).replayed for key in "fa"] == [True, False]


@pytest.mark.parametrize(
    ("sections", "cap", "mebibytes"),
    [
        ({}, 64 * 1024, 640),
        ({}, 768, 256),
        ({"queue": {"max_bytes": "1GiB"}, "limits": {"uploads": "1MiB"}}, 2048, 640 + 768),
        ({"limits": {"memory": "4GiB"}}, 768, 4096),
    ],
)
def test_the_default_follows_the_cap_and_the_other_limits(sections, cap, mebibytes):
    policy = Policy.model_validate({"pools": {"m": {"replicas": ["engine"]}}} | sections)
    assert policy.memory_limit(cap * MiB) == mebibytes * MiB


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_counts_while_it_arrives_and_blames_no_replica(gateway, engine, stream):
    async def endless(call):
        await (call.send(b"data: " + b"a" * 2 * MiB) if stream else start_body(call))
        await call.released.wait()

    async def start_body(call):
        call.response = web.StreamResponse(
            headers={"Content-Type": "application/json", "Content-Length": str(3 * MiB)}
        )
        await call.response.prepare(call.request)
        await call.response.write(b" " * 2 * MiB)

    engine.script = endless
    gw = await gateway(engine, limits={"memory": "1MiB"})
    for _ in range(4):
        assert (await gw.chat(stream=stream)).reason == "memory_full"
    assert await gw.metric("replica_info", state="up") == 1
    assert len(engine.calls) == 4
