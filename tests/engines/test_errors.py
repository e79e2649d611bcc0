"""A client's error reaches the client as vLLM's own, runs once, and counts against no replica."""

import json

import pytest

from tests.engines.observed import logged, replicas
from tests.engines.sdks import ERRORS, every_api, streamed_or_not
from tests.engines.vllm import CONTEXT, KEY, say
from tests.gateway.harness import CHAT, chat

_SCHEMA = {"type": "object", "properties": {"tide": {"$ref": "#/nowhere"}}}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "tide", "schema": _SCHEMA}}
BAD_GRAMMAR = {
    "chat": {"response_format": _FORMAT},
    "completions": {"response_format": _FORMAT},
    "responses": {"text": {"format": {"type": "json_schema", **_FORMAT["json_schema"]}}},
    "messages": {"output_config": {"format": {"type": "json_schema", "schema": _SCHEMA}}},
}
MORE_THAN_EJECTS = 4


async def error_of(reply):
    with pytest.raises(ERRORS) as raised:
        await reply
    return raised.value


async def assert_unharmed(gw, sdks):
    assert {replica["state"] for replica in (await replicas(gw)).values()} == {"up"}
    assert (await sdks.ask("chat", say("Fine"))).text == "Fine"


@every_api
@streamed_or_not
async def test_an_error_before_the_200(front, connect, vllm, api, stream):
    gw, sdks = await front(vllm)
    too_long = " tide" * CONTEXT
    direct = await error_of(connect(vllm, KEY).ask(api, too_long, stream=stream))
    for count in range(1, MORE_THAN_EJECTS + 1):
        error = await error_of(sdks.ask(api, too_long, stream=stream))
        assert (error.status_code, error.body) == (400, direct.body)
        record = await logged(gw, count)
        assert (record.outcome, record.executions) == ("replica_error", 1)
    await assert_unharmed(gw, sdks)


@every_api
async def test_an_error_after_the_200(front, connect, vllms, api):
    """vLLM compiles a grammar only after it has sent a stream's status."""
    gw, sdks = await front(*vllms)
    request = {"api": api, "prompt": "hi", "stream": True, **BAD_GRAMMAR[api]}
    direct = await error_of(connect(vllms[0], KEY).ask(**request))
    assert getattr(direct, "status_code", 200) == 200
    for count in range(1, MORE_THAN_EJECTS + 1):
        error = await error_of(sdks.ask(**request))
        assert error.status_code == 400
        assert ("/nowhere" in error.message) == ("/nowhere" in direct.message)
        # On Responses vLLM only drops the connection, which a crash would do too.
        assert (await logged(gw, count)).executions <= (2 if api == "responses" else 1)
    await assert_unharmed(gw, sdks)


async def test_an_unknown_model(front, vllm):
    gw, sdks = await front(vllm)
    error = await error_of(sdks.ask("chat", "hi", model="another"))
    assert error.status_code == 404
    assert "another" in error.message
    await assert_unharmed(gw, sdks)


async def test_a_client_cannot_set_vllms_priority(front, connect, vllm):
    """vLLM refuses this one, so it would show."""
    _, sdks = await front(vllm)
    request = {"api": "chat", "prompt": say("One"), "priority": "first"}
    assert (await error_of(connect(vllm, KEY).ask(**request))).status_code == 400
    assert (await sdks.ask(**request)).text == "One"


@pytest.mark.parametrize("field", ["user", "messages"])
async def test_half_an_emoji_is_for_vllm_to_judge(front, vllm, field):
    gw, _ = await front(vllm)
    half = {"user": chat(say("One"), user="\ud83d"), "messages": chat(say("One") + "\ud83d")}
    request = json.dumps(half[field] | {"max_tokens": 5}).encode()
    headers = {"Content-Type": "application/json"}
    direct = await gw.post(vllm.url + CHAT, request, key=KEY, headers=headers)
    answer = await gw.post(CHAT, request, key="app", headers=headers)
    assert (answer.status, answer.reason) == (direct.status, None)
