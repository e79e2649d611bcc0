"""Only a reply that ended properly is delivered as a success, or replayed."""

import asyncio
import gzip
import zlib

import pytest
from aiohttp import web

from tests.gateway.engine import SSE, answers, streams
from tests.gateway.harness import CHAT, chat
from tests.gateway.shapes import DONE, chunk, typed
from tests.gateway.waiting import until

MESSAGES, RESPONSES, SPEECH = "/v1/messages", "/v1/responses", "/v1/audio/speech"
SAID = {
    CHAT: chunk("a"),
    MESSAGES: typed("content_block_delta", delta={"text": "a"}),
    RESPONSES: typed("response.output_text.delta", delta="a"),
}
STREAM = chunk("a") * 2000 + chunk(finish="stop") + DONE


def raw(reply):
    async def script(call):
        call.request.transport.write(b"HTTP/1.1 200 OK\r\n" + reply)
        call.cut()
        return web.Response()

    return script


@pytest.mark.parametrize(
    ("path", "ending"),
    [
        (MESSAGES, typed("message_delta", delta={"stop_reason": None}) + typed("message_stop")),
        (MESSAGES, typed("message_stop")),
        (MESSAGES, DONE),
        (RESPONSES, typed("response.completed", response={"status": "cancelled"})),
        (RESPONSES, typed("response.failed", response={"status": "failed"})),
        (RESPONSES, DONE),
        (CHAT, chunk("b", "stop", index=1) + DONE),
    ],
)
async def test_an_aborted_stream_is_an_error_and_is_not_replayed(gateway, engine, path, ending):
    engine.script = streams(SAID[path], ending)
    gw = await gateway(engine)
    for _ in range(2):
        answer = await gw.post(path, chat(stream=True), headers={"Idempotency-Key": "k"})
        assert (answer.broken, answer.reason, answer.replayed) == (True, "replica_failed", False)
        assert b"message_stop" not in answer.body and b"response.completed" not in answer.body


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (MESSAGES, {"content": [{"type": "text", "text": "Half a"}], "stop_reason": None}),
        (MESSAGES, {"type": "message", "content": [{"type": "text", "text": "Half a"}]}),
        (RESPONSES, {"output": [], "status": "cancelled"}),
        (RESPONSES, {"output": [], "status": "in_progress"}),
    ],
)
async def test_an_aborted_body_is_moved_or_is_an_error(gateway, engines, path, body):
    engines[0].script = answers(200, body)
    gw = await gateway(*engines)
    for number in range(4):
        assert b"abcdefgh" in (await gw.post(path, chat(str(number)))).body
    engines[1].script = engines[0].script
    answer = await gw.post(path, chat())
    assert (answer.status, "before the end" in answer.json["error"]["message"]) == (500, True)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES, "/v1/embeddings"])
@pytest.mark.parametrize("body", [b'{"a": {"b": 1}', b'{"a": [NaN]', b'{"usage": 1, "a": []', b""])
async def test_json_without_a_length_must_be_whole(gateway, engine, path, body):
    engine.script = raw(b"Content-Type: application/json\r\n\r\n" + body)
    assert (await (await gateway(engine)).post(path, chat())).status == 502


@pytest.mark.parametrize("body", [b'[{"score": 1}]', b'{"usage": 1}', b'{"a": -Infinity}'])
async def test_json_of_an_unknown_shape_is_passed_on(gateway, engine, body):
    engine.script = raw(b"Content-Type: application/json\r\n\r\n" + body)
    assert (await (await gateway(engine)).post("/v1/rerank", chat())).body == body


@pytest.mark.parametrize(
    ("encoding", "data", "whole"),
    [
        ("gzip", gzip.compress(STREAM), True),
        ("gzip", gzip.compress(STREAM[:70]) + gzip.compress(STREAM[70:]), True),
        ("deflate", zlib.compress(STREAM), True),
        ("gzip", gzip.compress(STREAM)[:-100], False),
    ],
    ids=["gzip", "two members", "deflate", "cut"],
)
async def test_a_compressed_stream_is_relayed(gateway, engine, encoding, data, whole):
    headers = SSE | {"Content-Encoding": encoding}
    engine.script = lambda call: asyncio.sleep(0, web.Response(body=data, headers=headers))
    answer = await (await gateway(engine)).chat(stream=True, seed=1)
    assert (answer.body == STREAM, answer.broken) == (whole, not whole)


async def test_a_compressed_body_is_bounded_once_inflated(gateway, engine):
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    bomb = gzip.compress(b'{"a": "%s"}' % (b"x" * 2**20))
    engine.script = lambda call: asyncio.sleep(0, web.Response(body=bomb, headers=headers))
    gw = await gateway(engine)
    assert len((await gw.chat()).json["a"]) == 2**20
    gw.reconfigure(limits={"reply": "256KiB"})
    assert (await gw.chat()).reason == "reply_too_large"


@pytest.mark.parametrize("cut", [False, True])
async def test_audio_is_relayed_as_it_comes(gateway, engine, cut):
    async def script(call):
        call.response = web.StreamResponse(headers={"Content-Type": "audio/pcm"})
        await call.response.prepare(call.request)
        await call.send(b"first")
        await call.released.wait()
        await call.send(b"second")
        if cut:
            call.cut()

    engine.script = script
    gw = await gateway(engine)
    attempt = await gw.post(SPEECH, {"model": "m", "input": "hi"}).heard(b"first")
    engine.release()
    answer = await attempt
    assert (answer.body, answer.broken) == (b"firstsecond", cut)
    assert (await until(lambda: gw.records))[0].outcome == ("failed" if cut else "delivered")


@pytest.mark.parametrize("filler", [b"\n", b"\r\n", b"a\n"])
async def test_megabytes_of_empty_lines_are_passed_on(gateway, engine, filler):
    sent = chunk("a") + filler * 2**20 + b"\n\n" + chunk(finish="stop") + DONE
    engine.script = streams(sent)
    assert (await (await gateway(engine)).chat(stream=True)).body == sent


@pytest.mark.parametrize("known", [False, True])
async def test_only_an_unknown_server_may_leave_out_the_finish_reason(gateway, engine, known):
    if not known:
        engine.pages["/metrics"] = 404
    gw = await gateway(engine)
    engine.script = streams(chunk("a"), DONE)
    assert (await gw.chat(stream=True)).broken == known
    engine.script = answers(200, {"choices": [{"message": {}, "finish_reason": None}]})
    assert (await gw.chat()).status == (500 if known else 200)


@pytest.mark.parametrize("status", [204, 304])
async def test_a_reply_that_can_have_no_body_is_given_none(gateway, engine, status):
    engine.script = lambda call: asyncio.sleep(0, web.Response(status=status))
    answer = await (await gateway(engine)).post(SPEECH, {"input": "hi"})
    assert (answer.status, "Transfer-Encoding" in answer.headers) == (status, False)
