"""A call on a replica that fails is run again, or continued where that is safe."""

import asyncio

import pytest

from gateway.upstream import fleet
from replica import script
from replica.sim import SimRunner
from replica.timing import Timing
from tests.gateway import shapes
from tests.gateway.engine import TEXT, answers, streams
from tests.gateway.harness import CHAT, chat, pool
from tests.gateway.shapes import chunk
from tests.gateway.waiting import PATIENCE, until
from tests.replica.support import serving

COUNTED = {"stream_options": {"include_usage": True}}
ABORTED = {"choices": [{"message": {"content": "ab"}, "finish_reason": "abort"}]}


@pytest.fixture(autouse=True)
def replicas_are_known_from_the_start(monkeypatch):
    monkeypatch.setattr(fleet, "FIRST_LOOK", PATIENCE)


async def first_of(engines):
    """The engine that is running a call, and the other."""
    await until(lambda: any(engine.running for engine in engines))
    return engines if engines[0].running else engines[::-1]


@pytest.fixture
def interrupted(gateway, engines):
    """A stream whose replica dies after `abc`: its answer, and the calls that the other got."""

    async def run(body, path=CHAT, **settings):
        for engine in engines:
            engine.hold_at, engine.text = 3, "abc, and what is never heard"
        gw = await gateway(pool(*engines, **settings))
        attempt = await gw.post(path, body | {"stream": True}).heard(b'"c"')
        doomed, survivor = await first_of(engines)
        survivor.text = TEXT
        survivor.release()
        await doomed.kill()
        return await attempt, survivor.calls

    return run


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_without_output_moves_unnoticed(gateway, engines, stream):
    for engine in engines:
        engine.hold_at = 0
    gw = await gateway(*engines)
    attempt = gw.chat(stream=stream, seed=1)
    doomed, survivor = await first_of(engines)
    survivor.release()
    await doomed.kill()
    answer = await attempt
    assert (answer.text, answer.body.count(b"assistant")) == (TEXT[:8], 1)
    assert survivor.calls[0].body == doomed.calls[0].body


@pytest.mark.parametrize(
    "fault", [*map(answers, (500, 503, 429)), answers(200, ABORTED), streams()]
)
async def test_another_replica_answers_for_a_failing_or_busy_one(gateway, engines, fault):
    engines[0].script = fault
    gw = await gateway(*engines)
    for number in range(6):
        assert (await gw.chat(str(number))).text == TEXT[:8]
    assert engines[0].calls


async def test_a_crash_under_forty_streams_loses_none(gateway, engines):
    for engine in engines:
        engine.hold_at = 3
    gw = await gateway(*engines)
    attempts = [gw.chat(str(number), stream=True) for number in range(40)]
    for attempt in attempts:
        await attempt.heard(b'"c"')
    assert engines[0].running
    engines[1].release()
    await engines[0].kill()
    assert [answer.text for answer in await asyncio.gather(*attempts)] == [TEXT[:8]] * 40


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
async def test_a_continued_stream_is_one_stream(interrupted, limit):
    answer, (call,) = await interrupted(chat("hello", **{limit: 10}, **COUNTED))
    assert (answer.text, answer.broken) == (TEXT[:10], False)
    assert len({event["id"] for event in answer.events}) == 1
    assert (answer.body.count(b"assistant"), answer.body.count(b"[DONE]")) == (1, 1)
    usage = {"prompt_tokens": 5, "completion_tokens": 10, "total_tokens": 15}
    assert answer.events[-1]["usage"] == usage
    assert call.json["messages"][-1] == {"role": "assistant", "content": "abc"}
    assert (call.json[limit], call.json["add_generation_prompt"]) == (7, False)


async def test_a_text_completion_is_continued_within_its_default_length(interrupted):
    answer, (call,) = await interrupted({"prompt": "say>"}, "/v1/completions")
    assert (answer.text, call.json["prompt"]) == (TEXT[:16], "say>abc")


@pytest.mark.parametrize(
    ("fields", "text", "finish"),
    [
        ({"stop": ["f"]}, "abcde", "stop"),
        ({"stop": ["cde"]}, "abc", "stop"),
        ({"stop": ["cdX"]}, TEXT[:8], "stop"),
        ({"stop": ["cdX"], "max_tokens": 4}, "abcd", "length"),
    ],
)
async def test_stops_and_limits_hold_across_the_seam(interrupted, fields, text, finish):
    answer, _ = await interrupted(chat("hello", **fields, **COUNTED))
    *_, last, counted = answer.events
    assert (answer.text, answer.broken) == (text, False)
    assert last["choices"][0]["finish_reason"] == finish
    assert counted["usage"]["prompt_tokens"] == 5
    assert sum("usage" in event for event in answer.events) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function"}]},
        {"response_format": {"type": "json_object"}},
        {"n": 2},
        {"logprobs": True},
        {"seed": 0},
        {"frequency_penalty": 0.5},
        {"an_option_of_tomorrow": 1},
    ],
)
async def test_what_cannot_be_continued_safely_ends_in_an_error(interrupted, fields):
    answer, calls = await interrupted(chat(**fields))
    assert (answer.text, answer.reason, calls) == ("abc", "replica_failed", [])


@pytest.mark.parametrize("why", ["turned off", "unknown engine", "other model", "reasoning"])
async def test_a_stream_is_continued_only_where_that_is_known_to_work(interrupted, engines, why):
    async def reasons(call):
        await call.send(chunk(reasoning_content="hm"), chunk("ab"), chunk("c"))
        await call.released.wait()

    for engine in engines:
        if why == "unknown engine":
            del engine.pages["/metrics"]
        engine.model = engine.url if why == "other model" else "m"
        engine.script = reasons if why == "reasoning" else None
    answer, calls = await interrupted(chat(), continue_streams=why != "turned off")
    assert (answer.reason, calls) == ("replica_failed", [])


async def test_a_replica_that_has_just_changed_its_model_continues_nothing(gateway, engines):
    for engine in engines:
        engine.hold_at = 3
    gw = await gateway(*engines)
    attempt = await gw.chat(stream=True).heard(b'"c"')
    doomed, survivor = await first_of(engines)
    survivor.model = "upgraded"
    await doomed.kill()
    assert ((await attempt).reason, survivor.calls) == ("replica_failed", [])


async def test_a_stream_that_breaks_at_its_limit_ends_there(interrupted, engines):
    async def first(call):
        for engine in engines:
            engine.script = None
        await call.send(*map(chunk, "abc"))
        await call.released.wait()

    for engine in engines:
        engine.script = first
    answer, _ = await interrupted(chat("hello", max_tokens=3, **COUNTED))
    *_, last, counted = answer.events
    assert (answer.text, last["choices"][0]["finish_reason"]) == ("abc", "length")
    assert (counted["usage"]["prompt_tokens"], counted["usage"]["completion_tokens"]) == (5, 3)


async def test_a_template_that_closes_the_message_continues_nothing(interrupted, monkeypatch):
    tokenized = shapes.tokenized
    monkeypatch.setattr(
        shapes, "tokenized", lambda fields: tokenized(fields | {"continue_final_message": False})
    )
    answer, calls = await interrupted(chat())
    assert (answer.text, answer.reason, calls) == ("abc", "replica_failed", [])


async def test_a_prompt_is_continued_as_it_was_written(interrupted):
    answer, (call,) = await interrupted(chat("NaN \ud83d", priority=-1))
    assert (answer.text, call.prompt, "priority" in call.json) == (TEXT[:8], "NaN \ud83d", False)


async def test_a_stream_survives_two_seams(gateway, engines):
    for engine in engines:
        engine.hold_at = 3
    gw = await gateway(*engines)
    attempt = gw.chat("hello", stream=True, max_tokens=8, **COUNTED)
    for letter in (b'"c"', b'"f"'):
        await attempt.heard(letter)
        (await first_of(engines))[0].running[0].cut()
    answer = await attempt
    assert (answer.text, answer.events[-1]["usage"]["total_tokens"]) == (TEXT[:8], 13)


async def test_a_replica_with_a_device_fault_hands_over_its_stream_and_leaves(gateway):
    async with serving(SimRunner(Timing(50, 0, 0), 4096)) as faulty, serving() as sound:
        gw = await gateway(faulty)
        attempt = await gw.chat(stream=True, max_tokens=2000).heard()
        gw.reconfigure(pools={"m": pool(faulty, sound)})
        await until(lambda: gw.core.fleet.members["m", sound.url].continues)
        await faulty.fault("device")
        assert (await attempt).text == script.reply("hi", 2000)
        assert await gw.metric("replica_info", replica=faulty.url, state="down")


async def test_calls_wait_out_a_restart_of_the_only_replica(gateway, engine):
    engine.hold_at = 0
    gw = await gateway(engine)
    running = gw.chat("running")
    await engine.received(1)
    await engine.kill()
    arriving = gw.chat("arriving", stream=True)
    await gw.shows(queued=2, ready=False)
    assert [(await gw.get(path)).status for path in ("/health", "/ready")] == [200, 503]
    engine.release()
    await engine.start()
    assert [(await attempt).text for attempt in (running, arriving)] == [TEXT[:8]] * 2


async def test_with_no_replica_the_answer_is_a_json_503(gateway, engine):
    gw = await gateway(engine, defaults={"max_wait": "50ms"})
    await engine.kill()
    for prompt in ("finds out", "knows"):
        answer = await gw.chat(prompt)
        assert (answer.status, answer.json["error"]["code"]) == (503, "no_replica")
