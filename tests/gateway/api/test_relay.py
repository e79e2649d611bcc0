"""Replies reach the client unchanged and at once, and a broken one never looks whole."""

import asyncio
import json
import socket
import struct

import pytest
from aiohttp import web

from tests.gateway.engine import answers, streams
from tests.gateway.harness import CHAT, chat, pool
from tests.gateway.shapes import DONE, chunk, event
from tests.gateway.waiting import until

ROLE, STOP = chunk("", role="assistant"), chunk(finish="stop")
BULK = chunk("x" * 60_000)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
async def test_a_stream_arrives_byte_for_byte(gateway, engine, newline):
    parts = [b": ping\n\n", ROLE, b"id: 7\n", chunk("é"), chunk("x" * 2_000_000), STOP, DONE]
    parts = [part.replace(b"\n", newline) for part in parts]
    engine.script = streams(*parts)
    answer = await (await gateway(engine)).chat(stream=True)
    assert (answer.body == b"".join(parts), answer.broken) == (True, False)
    assert answer.headers["X-Accel-Buffering"] == "no"


@pytest.mark.parametrize("size", [10, 1_000_000])
async def test_a_body_and_its_headers_arrive_unchanged(gateway, engine, size):
    body = b'{ "odd":NaN , "text": "%s"}\n' % (b"x" * size)
    headers = {"Content-Type": "application/json", "X-Engine": "1", "Set-Cookie": "a=b"}
    engine.script = lambda call: asyncio.sleep(0, web.Response(body=body, headers=headers))
    gw = await gateway(engine)
    answer = await gw.chat(headers={"x-request-id": "mine"})
    assert answer.body == body
    assert [answer.headers.get(n) for n in ("X-Engine", "Set-Cookie")] == ["1", None]
    assert answer.headers.getall("x-request-id") == ["mine"]


async def test_the_status_waits_for_output_and_then_each_whole_event_is_flushed(gateway, engine):
    engine.script = lambda call: call.released.wait()
    gw = await gateway(engine)
    attempt = gw.chat(stream=True)
    call = await engine.received(1)
    await call.send(ROLE, b": ping\n\n")
    await gw.status()
    assert attempt.response is None
    await call.send(chunk("a"), chunk("b")[:20])
    await attempt.heard(b'"a"')
    assert attempt.received.endswith(chunk("a"))
    await call.send(chunk("b")[20:])
    await attempt.heard(b'"b"')


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [400, 404, 422, 429, 503])
async def test_a_replicas_error_keeps_its_status_body_and_retry_after(
    gateway, engine, stream, status
):
    engine.script = answers(status, {"error": "as written"}, {"Retry-After": "7"})
    answer = await (await gateway(engine)).chat(stream=stream)
    assert (answer.status, answer.json) == (status, {"error": "as written"})
    assert (answer.headers["Retry-After"], len(engine.calls)) == ("7", 1)


async def test_an_error_inside_a_200_gets_its_real_status(gateway, engine):
    error = {"error": {"message": "too long", "code": 400}}
    gw = await gateway(engine)
    for engine.script in (streams(ROLE, event(error), DONE), answers(200, error)):
        answer = await gw.chat(stream=True)
        assert (answer.status, answer.json) == (400, error)


async def test_an_event_with_an_aborted_choice_begins_no_stream(gateway, engine):
    choices = [{"index": 0, "delta": {"content": "a"}}, {"index": 1, "finish_reason": "abort"}]
    engine.script = streams(event({"choices": choices}), DONE)
    assert (await (await gateway(engine)).chat(stream=True, n=2)).status == 500


async def reset(call):
    linger = struct.pack("ii", 1, 0)
    sock = call.request.transport.get_extra_info("socket")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    call.request.transport.abort()


async def garble(call):
    call.request.transport.write(b"not a chunk size\r\n")
    await asyncio.Event().wait()


ENDINGS = {
    "a clean end": streams(),
    "a closed socket": streams(cut=True),
    "a reset": reset,
    "broken framing": garble,
    "half an event": streams(STOP[:-9]),
    "an error event": streams(event({"error": {"message": "the engine died"}}), DONE),
    "an abort": streams(chunk(finish="abort"), DONE),
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_cut_stream_ends_in_an_error_and_without_its_last_chunk(gateway, engine, ending):
    async def script(call):
        await call.send(ROLE, chunk("a"), chunk("b"), chunk("c"))
        await call.released.wait()
        await ENDINGS[ending](call)

    engine.script = script
    gw = await gateway(pool(engine, health={"interval": "50ms"}))
    attempt = await gw.chat(stream=True).heard(b'"c"')
    engine.release()
    answer = await attempt
    assert (answer.text, answer.broken, answer.reason) == ("abc", True, "replica_failed")
    assert b"[DONE]" not in answer.body
    assert (len(engine.calls), await gw.metric("attempts_total", outcome="failed")) == (1, 1)


@pytest.mark.parametrize("batch", [{"n": 2}, {"prompt": ["a", "b"]}, {"prompt": [[1], [2]]}])
async def test_a_stream_is_not_whole_until_every_choice_is(gateway, engine, batch):
    engine.script = streams(chunk("a"), STOP)
    gw = await gateway(engine)
    assert (await gw.post("/v1/completions", {"stream": True, **batch})).broken
    engine.script = streams(chunk("a"), STOP, chunk("b", "stop", index=1))
    assert not (await gw.post("/v1/completions", {"stream": True, **batch})).broken


async def test_a_stream_that_has_finished_is_whole_whoever_then_hangs_up(gateway, engine):
    async def script(call):
        await call.send(chunk("a"), STOP, DONE)
        await call.released.wait()
        call.cut()

    engine.script = script
    gw = await gateway(engine)
    await (await gw.chat(stream=True).heard(b"[DONE]")).hang_up()
    attempt = await gw.chat(stream=True).heard(b"[DONE]")
    engine.release()
    assert not (await attempt).broken
    assert [record.outcome for record in gw.records] == ["delivered"] * 2
    assert await gw.metric("uncollected_total") == 0


@pytest.mark.parametrize(
    "reply",
    [
        b"not HTTP at all\r\n\r\n",
        b'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 99\r\n\r\n{"a":',
        b'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n\r\n{"choices": [{"text": "cu',
        b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n",
    ],
)
async def test_a_cut_body_is_a_502(gateway, engine, reply):
    async def script(call):
        call.request.transport.write(reply)
        call.cut()
        return web.Response()

    engine.script = script
    answer = await (await gateway(engine)).chat()
    assert (answer.status, answer.reason) == (502, "replica_failed")


@pytest.mark.parametrize("piece", [b"x" * 60_000, b": ping\n\n" * 8000], ids=["line", "preamble"])
async def test_endless_output_is_cut_at_the_reply_limit(gateway, engine, piece):
    async def endless(call):
        while True:
            await call.send(piece)
            await asyncio.sleep(0)

    engine.script = endless
    gw = await gateway(engine, limits={"reply": "256KiB"})
    assert (await gw.chat(stream=True)).reason == "reply_too_large"
    engine.script = answers(200, {"text": "x" * 300_000})
    answer = await gw.chat()
    assert (answer.reason, answer.headers["x-should-retry"]) == ("reply_too_large", "false")


async def test_many_small_events_in_the_first_read_are_not_one_large_one(gateway, engine):
    burst = chunk("x") * 200 + STOP + DONE
    engine.script = streams(burst)
    gw = await gateway(engine, limits={"reply": "1KiB"})
    assert (await gw.chat(stream=True)).body == burst


def stalled_reader(gw, *headers):
    """A client that sends a request and reads nothing."""
    body = json.dumps(chat(stream=True))
    head = [f"POST {CHAT} HTTP/1.1", "Host: x", f"Content-Length: {len(body)}", *headers]
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.connect(("127.0.0.1", gw.port))
    sock.sendall("\r\n".join([*head, "", body]).encode())
    return sock


async def test_a_stalled_reader_holds_back_its_replica_and_is_dropped(gateway, engine):
    sent = 0

    async def flood(call):
        nonlocal sent
        while sent < 200_000_000:
            await call.send(BULK)
            sent += len(BULK)

    engine.script = flood
    gw = await gateway(engine, timeouts={"write": "300ms"})
    with stalled_reader(gw):
        await until(lambda: gw.records and engine.calls[0].cancelled)
    assert gw.records[0].reason == "slow_reader"
    assert sent < 50_000_000  # what the kernel's four socket buffers can hold, at the most


async def test_a_stalled_follower_holds_back_nobody(gateway, engine):
    async def script(call):
        await call.released.wait()
        await call.send(*[BULK] * 300, STOP, DONE)

    engine.script = script
    gw = await gateway(engine, limits={"replay_call": "1MiB"})
    fast = gw.post(CHAT, chat(stream=True), headers={"Idempotency-Key": "k"})
    await engine.received(1)
    same = ("Idempotency-Key: k", "Content-Type: application/json", "Accept: */*")
    with stalled_reader(gw, *same):
        await until(lambda: sum(gw.core.switchboard._live.values()) == 2)
        engine.release()
        assert len((await fast).body) == 300 * len(BULK) + len(STOP + DONE)
