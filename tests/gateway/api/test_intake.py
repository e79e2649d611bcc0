"""What reaches a replica, and what is refused before it costs anything."""

import asyncio
import gzip
import io
import json

import aiohttp
import pytest
from aiohttp import web

from gateway.http import server
from tests.gateway.harness import CHAT, chat, pool, tenants
from tests.gateway.waiting import until

JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Basic a"}, 401),
        ({"Authorization": "Bearer \xe9"}, 401),
        ({"Authorization": "Bearer a"}, 200),
        ({"Authorization": "bearer  a"}, 200),
        ({"x-api-key": "a"}, 200),
        ({"api-key": "a"}, 200),
        ({"api-key": "wrong"}, 401),
    ],
)
async def test_the_key_names_the_tenant(gateway, engine, headers, status):
    gw = await gateway(engine, tenants=tenants(a={}))
    answer = await gw.chat(headers=headers)
    assert (answer.status, len(engine.calls)) == (status, status == 200)
    assert answer.headers["request-id"] == answer.headers["x-request-id"]
    assert answer.headers["x-request-id"] == gw.records[0].request_id


@pytest.mark.parametrize("header", ["Authorization", "x-api-key", "api-key"])
async def test_anonymous_callers_with_different_keys_share_no_answer(gateway, engine, header):
    gw = await gateway(engine)
    answers = [await gw.chat(idempotency="k", headers={header: key}) for key in "aba"]
    assert [answer.replayed for answer in answers] == [False, False, True]


async def test_a_key_can_be_stored_as_a_hash_which_is_no_key_itself(gateway, engine):
    hashed = "sha256:ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb"
    gw = await gateway(engine, tenants={"t": {"keys": [hashed]}})
    assert [(await gw.chat(key=key)).status for key in ("a", hashed)] == [200, 401]


async def test_bad_bodies_and_headers_are_refused_and_cost_nothing(gateway, engine):
    gw = await gateway(engine, defaults={"limits": {"requests_per_minute": 1}})
    deep = b'{"messages":' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    for body in (
        b"",
        b"[]",
        b"7",
        b'{"model": ',
        b'{"model": "\xff"}',
        b"{} {}",
        b'{"n": []}',
        deep,
    ):
        answer = await gw.post(CHAT, body)
        assert (answer.status, answer.reason) == (400, "invalid_request"), body[:20]
    for headers in (
        {"x-tidegate-priority": "urgent"},
        {"Idempotency-Key": "k" * 256},
        {"Idempotency-Key": '""'},
    ):
        assert (await gw.chat(headers=headers)).status == 400
    assert not engine.calls
    assert (await gw.chat()).status == 200


async def test_odd_values_are_left_for_the_engine_to_judge(gateway, engine):
    engine.script = lambda call: asyncio.sleep(0, web.Response(status=400))
    gw = await gateway(engine)
    scalars = ("model", "stream", "n", "max_tokens", "prompt_cache_key")
    for value in (None, -1, 10**30, 0.5, "x", [], [[]], {"a": 1}):
        names = ("messages", "prompt", *(() if isinstance(value, list | dict) else scalars))
        for path in (CHAT, "/v1/completions", "/v1/embeddings", "/v1/responses"):
            answer = await gw.post(path, dict.fromkeys(names, value))
            assert (answer.status, answer.reason) == (400, None)
    for text in ("0", "-1", "nan", "inf", "NOT_GIVEN", "None", "9" * 5000):
        headers = dict.fromkeys(("x-stainless-timeout", "x-stainless-retry-count"), text)
        assert (await gw.chat(headers=headers)).reason is None


async def test_only_inference_paths_reach_a_replica(gateway, engine):
    gw = await gateway(engine)
    for path in ("/v1/load_lora_adapter", "/sleep", "/metrics", "/tokenize", "/", f"{CHAT}/x"):
        assert (await gw.post(path, {})).reason == "unknown_path"
    assert (await gw.get("/metrics")).status == 404
    assert (await gw.get(CHAT)).status == 405
    assert (await gw.get("/v1/responses/..%2F..%2Fsleep")).reason == "unknown_path"
    assert not engine.calls


async def test_the_model_chooses_the_pool_and_a_lone_pool_takes_any(gateway, engines):
    gw = await gateway(pools={"a": pool(engines[0]), "org/b": pool(engines[1])})
    assert (await gw.chat(model="org/b")).status == 200
    assert [len(engine.calls) for engine in engines] == [0, 1]
    assert (await gw.chat(model="c")).reason == "unknown_model"
    assert [model["id"] for model in (await gw.get("/v1/models")).json["data"]] == ["a", "org/b"]
    assert (await gw.get("/v1/models/org/b")).json["id"] == "org/b"
    assert (await gw.get("/v1/models/c")).status == 404
    assert (await (await gateway(engines[0])).chat(model="anything")).status == 200


async def test_without_a_policy_the_engines_own_names_are_listed(gateway, new_engine):
    gw = await gateway(pools={"default": pool(await new_engine(model="org/llama"))})

    async def listed():
        return (await gw.get("/v1/models")).json["data"][0]["id"] == "org/llama"

    await until(listed)


async def test_bodies_and_queries_arrive_byte_for_byte(gateway, engine):
    gw = await gateway(engine)
    body = b'{ "invented" : [1.0, 1e3, "\\u00e9 \xc3\xa9"],\r\n"messages":[{"content":"hi"}] }\n'
    await gw.post(f"{CHAT}?a=b%20c&d", body, headers=JSON)
    assert (engine.calls[0].body, engine.calls[0].request.raw_path) == (body, f"{CHAT}?a=b%20c&d")


async def test_keys_and_control_headers_stay_behind(gateway, engine):
    gw = await gateway(pool(engine, api_key="upstream"), tenants=tenants(secret={}))
    kept = ("X-Vllm-Priority", "X-Conversation-Id", "Cookie", "X-Hop", "Idempotency-Key")
    headers = dict.fromkeys((*kept, "x-api-key"), "secret") | {"Connection": "X-Hop"}
    await gw.chat(key="secret", headers=headers | {"traceparent": "passed", "X-Mine": "passed"})
    seen = engine.calls[0].headers
    assert "secret" not in seen.values()
    assert (seen["Authorization"], seen["X-Mine"]) == ("Bearer upstream", "passed")


async def test_an_anonymous_callers_credential_is_passed_on(gateway, engine):
    gw = await gateway(engine)
    await gw.chat(key="mine")
    assert engine.calls[0].headers["Authorization"] == "Bearer mine"


@pytest.mark.parametrize("size", [40_000, 2_000_000, 20_000_000])
async def test_large_images_pass_and_are_not_priced_by_their_length(gateway, engine, size):
    engine.script = lambda call: asyncio.sleep(0, web.json_response({}))
    gw = await gateway(engine)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}
    body = json.dumps(chat([image])).encode()
    assert (await gw.post(CHAT, io.BytesIO(body))).status == 200
    assert engine.calls[0].body == body
    assert gw.records[0].prompt_tokens < 2000


async def test_the_body_limit_holds_however_the_body_is_sent(gateway, engine):
    gw = await gateway(engine, limits={"body": "64KiB"})
    large = json.dumps(chat("a" * 900_000)).encode()

    async def chunked():
        yield large

    zipped = {"Content-Encoding": "gzip"}
    for body, headers in ((large, {}), (chunked(), {}), (gzip.compress(large), zipped)):
        answer = await gw.post(CHAT, body, headers=headers)
        assert (answer.status, answer.json["error"]["code"]) == (413, "body_too_large")
    small = json.dumps(chat()).encode()
    assert (await gw.post(CHAT, gzip.compress(small), headers=zipped)).status == 200
    assert (engine.calls[0].body, engine.calls[0].headers.get("Content-Encoding")) == (small, None)
    for garbled in (b"not gzip", gzip.compress(small)[:-1], gzip.compress(small) * 2):
        assert (await gw.post(CHAT, garbled, headers=zipped)).reason == "invalid_request"


async def test_a_refused_body_is_never_inflated(gateway, engine):
    gw = await gateway(engine, tenants=tenants(a={}))
    # An inflater would have failed on it, and the request would have got no reason.
    for _ in range(2):
        answer = await gw.post(CHAT, b"not zstd", headers={"Content-Encoding": "zstd"})
        assert answer.reason == "unauthorized"


async def test_a_client_that_expects_100_continue_gets_it(gateway, engine):
    gw = await gateway(engine)
    assert (await gw.post(CHAT, chat(), expect100=True)).status == 200


async def stalls_after(size):
    yield b" " * size
    await asyncio.Event().wait()


async def test_a_slow_upload_times_out(gateway, engine):
    gw = await gateway(engine, timeouts={"upload": "50ms"})
    answer = await gw.post(CHAT, stalls_after(10))
    assert (answer.status, answer.reason) == (408, "upload_timeout")


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"])
@pytest.mark.parametrize("drip", [b"", b"a"])
async def test_a_connection_that_never_finishes_its_headers_is_closed(
    gateway, engine, monkeypatch, before, drip
):
    monkeypatch.setattr(server, "KEEP_ALIVE", 0.1)
    gw = await gateway(engine)
    reader, writer = await asyncio.open_connection("127.0.0.1", gw.port)
    writer.write(before + (drip and b"GET /health HTTP/1.1\r\nHost: "))
    closed = asyncio.create_task(reader.read())
    while not closed.done():
        writer.write(drip)
        await asyncio.wait([closed], timeout=0.02)
    writer.close()
    assert closed.exception() or b" 400 " not in closed.result()


async def test_unfinished_uploads_share_one_bound(gateway, engine):
    gw = await gateway(engine, limits={"body": "64KiB", "uploads": "64KiB"})
    gw.post(CHAT, stalls_after(40_000))
    await until(lambda: gw.leaks().get("uploads") == 40_000)
    refused = await gw.post(CHAT, stalls_after(40_000))
    assert (refused.status, refused.reason) == (503, "uploads_full")
    assert (await gw.chat()).status == 200


async def test_forms_and_plain_text_are_opaque(gateway, engines):
    engines[1].script = lambda call: asyncio.sleep(0, web.Response(text="a transcript"))
    gw = await gateway(pools={"m": pool(engines[0]), "écoute": pool(engines[1])})
    form = aiohttp.FormData({"model": "écoute"})
    form.add_field("file", bytes(range(256)), filename="a.wav")
    answer = await gw.post("/v1/audio/transcriptions", form)
    assert (answer.body, answer.headers["Content-Type"][:10]) == (b"a transcript", "text/plain")
    assert bytes(range(256)) in engines[1].calls[0].body


async def test_cors_is_off_unless_the_origin_is_listed(gateway, engine):
    gw = await gateway(engine, tenants=tenants(a={}))
    ours, theirs = {"Origin": "https://app.example"}, {"Origin": "https://other.example"}
    allow = "Access-Control-Allow-Origin"
    assert allow not in (await gw.chat(key="a", headers=ours)).headers
    gw.reconfigure(cors={"origins": ["https://App.example/"]})
    asked = {"Access-Control-Request-Headers": "authorization,x-stainless-os"}
    preflight = await gw.request("OPTIONS", CHAT, headers=ours | asked)
    assert (preflight.status, preflight.headers[allow]) == (204, ours["Origin"])
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    for request in ({"key": "a"}, {"key": "a", "stream": True}, {"key": "wrong"}):
        assert (await gw.chat(headers=ours, **request)).headers[allow] == ours["Origin"]
    assert allow not in (await gw.chat(key="a", headers=theirs)).headers


async def test_a_length_may_have_any_number_of_leading_zeros(gateway, engine):
    gw = await gateway(engine, limits={"body": "1KiB"})
    reader, writer = await asyncio.open_connection("127.0.0.1", gw.port)
    writer.write(f"POST {CHAT} HTTP/1.1\r\nContent-Length: {2000:05000}\r\n\r\n".encode())
    assert (await reader.readline()).split()[1] == b"413"
    writer.close()
