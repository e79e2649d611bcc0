"""What reaches an engine: no caller's controls, and every other value as it was written."""

import json

import pytest

from tests.gateway.harness import CHAT, chat, pool

PATHS = [CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"]


@pytest.mark.parametrize("path", PATHS)
async def test_no_caller_controls_the_engine(gateway, engine, path):
    controls = {"priority": -1000, "kv_transfer_params": {"remote_host": "x"}, "rid": "theirs"}
    names = ("x-sgl-a", "X-SGLExt-a", "x-override-priority", "x-vllm-priority", "Origin")
    gw = await gateway(engine)
    body = chat(**controls, vllm_xargs=controls | {"mine": 1})
    assert (await gw.post(path, body, headers=dict.fromkeys(names, "1"))).status == 200
    assert engine.calls[0].json == chat(vllm_xargs={"mine": 1})
    assert not any(name in engine.calls[0].headers for name in names)


async def test_a_control_cannot_be_disguised_and_its_neighbours_are_untouched(gateway, engine):
    kept = b'"prompt":"priority \\ud83d NaN","a":[1.10, 1e400, NaN]'
    gw = await gateway(engine)
    await gw.post(CHAT, b'{"priorit\\u0079":-1,%s,"priority":-2}' % kept)
    assert engine.calls[0].body == b"{%s}" % kept


@pytest.mark.parametrize(
    "body",
    [
        b'{"prompt": "half \\ud83d"}',
        b'{"prompt": "\\uDE00 half", "user": "\\ud83d"}',
        b'{"prompt": "a", "temperature": NaN, "logit_bias": {"1": -Infinity}}',
        b'\xef\xbb\xbf{"prompt": "a"}',
    ],
)
async def test_what_the_engines_parser_takes_is_passed_on(gateway, engine, body):
    gw = await gateway(engine)
    assert ((await gw.post(CHAT, body)).status, engine.calls[0].body) == (200, body)
    assert (await gw.post(CHAT, body[:-1] + b', "stream": true}')).status == 200
    assert engine.calls[1].body.startswith(body[:-1])


async def test_an_object_of_too_many_fields_to_edit_is_refused(gateway, engine):
    body = chat(priority=1) | dict.fromkeys(map(str, range(2000)), 0)
    answer = await (await gateway(engine)).post(CHAT, json.dumps(body).encode())
    assert (answer.reason, engine.calls) == ("invalid_request", [])


@pytest.mark.parametrize(
    "headers",
    [
        b"content-disposition:form-data;name=model",
        b'Content-Type: text/plain\r\nContent-Disposition: form-data; name="model"; x="y"',
        b'Content-Disposition: form-data;\r\n name="model"',
    ],
)
async def test_a_form_names_its_model_in_any_legal_way(gateway, engines, headers):
    decoy = b'Content-Disposition: form-data; name="file"; filename="model"\r\n\r\n'
    decoy += b'name="model"\r\n\r\nother\r\n'
    form = b"--a b\r\n%s\r\n--a b\r\n%s\r\n\r\nasr\r\n--a b--\r\n" % (decoy, headers)
    gw = await gateway(pools={"other": pool(engines[0]), "asr": pool(engines[1])})
    kind = {"Content-Type": 'multipart/form-data; charset=utf-8; boundary="a b"'}
    gw.post("/v1/audio/transcriptions", form, headers=kind)
    assert (await engines[1].received(1)).body == form


async def test_a_large_body_is_edited_like_a_small_one(gateway, engine):
    body = chat("0123456789" * 300_000, stream=True)
    assert (await (await gateway(engine)).post(CHAT, body)).status == 200
    assert engine.calls[0].json == body | {"stream_options": {"include_usage": True}}
