"""One of two vLLMs is drained, aborts, is killed or is terminated while it has calls."""

import pytest

from tests.engines.observed import logged, replica_shows
from tests.engines.sdks import ERRORS, streamed_or_not
from tests.engines.vllm import ENDLESS, say

SCRIPT = say("The tide comes in, and<hold> then the tide goes out.")
TEXT = "The tide comes in, and then the tide goes out."
LONG = " on" * 100


async def drain(gw, engine, action="drain"):
    """Returns how many calls the engine still has."""
    return (await gw.admin(f"/{action}", {"replica": engine.url})).json["calls"]


async def test_a_drained_replica_finishes_its_calls_and_gets_no_more(front, vllms):
    first, second = vllms
    gw, sdks = await front(first, second)
    await drain(gw, second)
    before = await first.shows(running=0)
    with first.holding():
        reply = await sdks.ask("chat", SCRIPT, stream=True).begun()
        await drain(gw, second, "undrain")
        assert await drain(gw, first) == 1
        for _ in range(3):
            assert (await sdks.ask("chat", SCRIPT)).text == TEXT
    assert (await reply).text == TEXT
    await logged(gw, 4)
    assert [record.replica for record in gw.records] == [second.url] * 3 + [first.url]
    assert await drain(gw, first) == 0
    assert await first.work_since(before) == reply.usage


async def test_a_stored_response_is_followed_to_its_replica(front, vllms):
    gw, sdks = await front(*vllms)
    stored = []
    for elsewhere in vllms:
        await drain(gw, elsewhere)
        stored.append(await sdks.openai.responses.create(model="m", input=say("One")))
        await drain(gw, elsewhere, "undrain")
    for response in stored:
        assert (await sdks.openai.responses.retrieve(response.id)).output_text == "One"
        reply = await sdks.ask("responses", say("Two"), previous_response_id=response.id)
        assert reply.text == "Two"


@streamed_or_not
@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_reply_that_vllm_aborts_is_not_passed_off_as_whole(front, vllms, api, stream):
    """Not so on Responses, where vLLM calls an aborted reply `completed`."""
    survivor, aborting = vllms
    gw, sdks = await front(*vllms)
    await drain(gw, survivor)
    await aborting.shows(running=0)
    reply = sdks.ask(api, say(LONG), stream=stream)
    await (reply.begun() if stream else aborting.shows(running=1))
    await drain(gw, survivor, "undrain")
    assert (await gw.post(f"{aborting.url}/abort_requests", {})).json["aborted"] == 1
    if stream and api == "messages":
        with pytest.raises(ERRORS):
            await reply
    else:
        assert (await reply).text == LONG
        assert (await logged(gw)).executions == 2


async def test_a_kill_under_streams(front, vllms):
    """Plain chat finishes on the other replica. What cannot be continued is an error."""
    survivor, doomed = vllms
    gw, sdks = await front(survivor, doomed)
    whole = await sdks.ask("chat", SCRIPT, stream=True)
    await drain(gw, survivor)
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    others = {
        "samples": await sdks.ask("chat", say(ENDLESS), stream=True, n=2).begun(),
        "reasoning": await sdks.ask("chat", say(ENDLESS), stream=True, **thinking).begun(),
        "responses": await sdks.ask("responses", say(ENDLESS), stream=True).begun(),
        "messages": await sdks.ask("messages", say(ENDLESS), stream=True).begun(),
    }
    with doomed.holding():
        unstreamed = sdks.ask("messages", say(LONG))
        await doomed.shows(running=6)
        plain = await sdks.ask("chat", SCRIPT, stream=True).begun()
        await drain(gw, survivor, "undrain")
        doomed.kill()
    assert await plain == whole
    assert (await unstreamed).text == LONG
    for shape, reply in others.items():
        with pytest.raises(ERRORS, match="replica"):
            await reply
        assert reply.finish is None, shape
    assert await gw.metric("failovers_total", kind="continued") == 1
    await replica_shows(gw, doomed, state="down")


async def test_sigterm_with_default_flags(front, vllms):
    """vLLM closes its listener and leaves its streams silent, so nothing but a probe tells."""
    survivor, stopping = vllms
    gw, sdks = await front(*vllms, timeouts={"stall": "1h"})
    await drain(gw, survivor)
    reply = await sdks.ask("chat", say(LONG), stream=True).begun()
    await drain(gw, survivor, "undrain")
    stopping.child.process.terminate()
    try:
        assert (await reply).text == LONG
    finally:
        stopping.kill()
    assert (await logged(gw)).replica == survivor.url
