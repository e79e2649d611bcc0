"""Whose fault an error is decides what is run again, who is ejected and what the client is told."""

import asyncio
import errno
from email.utils import formatdate
from time import monotonic, time

import pytest

from tests.gateway.engine import TEXT, answers, streams
from tests.gateway.harness import CHAT, chat, pool, tenants
from tests.gateway.shapes import DONE, chunk, event, typed
from tests.gateway.waiting import until

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
QUOTED = (
    "2 validation errors for ChatCompletionStreamResponse\nmodel\n  Field required [type=missing, "
    "input_value={'error': {'message': \"Gr...am': None, 'code': 400}}, input_type=dict]"
)
CREATED = typed("response.created", response={"id": "r", "status": "in_progress"})


async def up(gw):
    return await gw.metric("replica_info", state="up")


def executions(engines):
    return sum(len(engine.calls) for engine in engines)


def failing_on_bad_input(engine):
    async def script(call):
        return await (answers(500) if call.prompt.startswith("bad") else engine.answer)(call)

    return script


@pytest.mark.parametrize("replicas", [1, 2, 3])
@pytest.mark.parametrize("at_once", [1, 30])
async def test_input_that_fails_everywhere_ejects_nobody(gateway, new_engine, replicas, at_once):
    engines = [await new_engine() for _ in range(replicas)]
    for engine in engines:
        engine.script = failing_on_bad_input(engine)
    gw = await gateway(*engines, tenants=tenants(good={}, bad={}))
    assert (await gw.chat(key="good")).status == 200
    for batch in range(30 // at_once):
        bad = await asyncio.gather(
            *(gw.chat(f"bad {batch} {n}", key="bad") for n in range(at_once))
        )
        assert ({answer.status for answer in bad}, await up(gw)) == ({500}, replicas)
    assert (await gw.chat(key="good")).status == 200


async def test_a_replica_that_fails_everything_does_not_empty_the_queue(gateway, engines):
    sound, broken = engines
    sound.hold_at, broken.script = 0, answers(500)
    gw = await gateway(pool(*engines, max_concurrency=1))
    attempts = [gw.chat(str(number)) for number in range(40)]
    await gw.shows(queued=39)
    sound.release()
    assert {answer.status for answer in await asyncio.gather(*attempts)} == {200}


@pytest.mark.parametrize("retries", [{"failovers": 0}, {"budget": 0}])
async def test_a_broken_replica_is_ejected_without_failovers_too(gateway, engines, retries):
    engines[0].script = answers(500)
    gw = await gateway(*engines, defaults={"retries": retries})

    async def ejected():
        await gw.chat(str(len(gw.records)))
        return await up(gw) == 1

    await until(ejected)
    assert len(engines[0].calls) == 3


@pytest.mark.parametrize(
    ("path", "error", "status"),
    [
        (CHAT, event({"error": {"message": "no", "type": "BadRequestError", "code": 400}}), 400),
        (CHAT, event({"error": {"message": "no", "http_status_code": 422}}), 422),
        (CHAT, event({"error": "no", "error_type": "validation"}), 400),
        (CHAT, event({"object": "error", "message": "no", "code": 400}), 400),
        (CHAT, event({"error": {"message": "no", "code": "context_length_exceeded"}}), 400),
        (MESSAGES, typed("error", error={"type": "invalid_request_error", "message": "no"}), 400),
        (MESSAGES, typed("error", error={"type": "internal_error", "message": QUOTED}), 400),
        (RESPONSES, typed("error", code="invalid_prompt", message="no"), 400),
        (RESPONSES, typed("response.failed", response={"error": {"code": "invalid_image"}}), 400),
    ],
)
async def test_a_clients_error_after_the_200_stays_one(gateway, engines, path, error, status):
    for engine in engines:
        engine.script = streams(error, DONE)
    gw = await gateway(*engines)
    for number in range(8):
        assert (await gw.post(path, chat(str(number), stream=True))).status == status
    assert (executions(engines), await up(gw)) == (8, 2)


@pytest.mark.parametrize(
    ("path", "script"),
    [
        (RESPONSES, streams(CREATED, cut=True)),
        (MESSAGES, streams(typed("error", error={"type": "internal_error", "message": "no"}))),
    ],
)
async def test_a_disguised_clients_error_is_known_by_its_repeat(gateway, engines, path, script):
    for engine in engines:
        engine.script = script
    gw = await gateway(*engines)
    for number in range(4):
        answer = await gw.post(path, chat(str(number), stream=True))
        assert (answer.status, answer.json["error"]["type"]) == (400, "invalid_request_error")
    assert (executions(engines), await up(gw)) == (8, 2)
    engines[1].script = None
    for number in range(4):
        assert (await gw.post(path, chat(f"good {number}", stream=True))).status == 200


@pytest.mark.parametrize("status", [401, 403])
async def test_a_replica_that_refuses_the_pools_key_is_at_fault(gateway, engines, status):
    engines[0].script = answers(status)
    gw = await gateway(pool(*engines, api_key="own"))
    results = await asyncio.gather(*(gw.chat(str(number)) for number in range(8)))
    assert {answer.status for answer in results} == {200}

    async def ejected():
        return (await gw.chat(str(len(gw.records)))).status == 200 and await up(gw) == 1

    await until(ejected)
    engines[1].script = answers(status)
    assert (await gw.chat()).status == {401: 502, 403: 403}[status]  # the client's key is fine


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(("status", "told"), [(401, 502), (403, 403)])
async def test_input_that_is_denied_everywhere_ejects_nobody(
    gateway, new_engine, replicas, status, told
):
    engines = [await new_engine() for _ in range(replicas)]
    for engine in engines:
        engine.script = answers(status)
    gw = await gateway(pool(*engines, api_key="own"))
    assert [(await gw.chat(str(number))).status for number in range(5)] == [told] * 5
    assert (executions(engines), await up(gw)) == (5 * replicas, replicas)


async def test_a_wrong_key_is_found_out_without_failovers_too(gateway, engine, new_engine):
    other = await new_engine(key="another")
    gw = await gateway(pool(engine, other, api_key="own"), defaults={"retries": {"failovers": 0}})
    failed = []

    async def ejected():
        failed.append((await gw.chat(str(len(failed)))).status != 200)
        return await up(gw) == 1

    await until(ejected)
    assert sum(failed) == 3


@pytest.mark.parametrize("settings", [{}, {"api_key": "own"}])
async def test_billing_headers_go_only_with_the_callers_key(gateway, engine, settings):
    gw = await gateway(pool(engine, **settings))
    billing = {"OpenAI-Organization": "org", "OpenAI-Project": "project"}
    await gw.chat(key="mine", headers=billing)
    assert [name in engine.calls[0].headers for name in billing] == [not settings] * 2


async def test_one_callers_rate_limit_holds_up_no_other(gateway, engine):
    gw = await gateway(engine, defaults={"max_wait": "1s"})
    engine.script = answers(429, headers={"Retry-After": "100"})
    answer = await gw.chat(key="spent")
    assert (answer.status, answer.headers["Retry-After"], len(engine.calls)) == (429, "100", 1)
    engine.script = None
    assert (await gw.chat(key="fresh")).status == 200


@pytest.mark.parametrize("retries", [{"failovers": 0}, {"budget": 0}])
async def test_one_dropped_stream_is_not_called_a_bad_request(gateway, engine, retries):
    engine.script = streams(CREATED, cut=True)
    gw = await gateway(engine, defaults={"retries": retries})
    assert ((await gw.post(RESPONSES, chat(stream=True))).status, len(engine.calls)) == (502, 1)


async def test_a_lone_replica_shows_a_bad_request_by_dropping_it_twice(gateway, engine):
    engine.script = streams(CREATED, cut=True)
    gw = await gateway(engine)
    assert ((await gw.post(RESPONSES, chat(stream=True))).status, len(engine.calls)) == (400, 2)


async def test_a_refusal_of_the_callers_own_key_is_the_callers(gateway, engines):
    for engine in engines:
        engine.script = answers(401)
    gw = await gateway(*engines)
    assert {(await gw.chat(str(n), key="wrong")).status for n in range(8)} == {401}
    assert (executions(engines), await up(gw)) == (8, 2)


async def test_a_replica_without_the_model_hands_its_calls_on(gateway, engine, new_engine):
    other = await new_engine(model="another")
    other.script = answers(404)
    gw = await gateway(engine, other)
    assert {(await gw.chat(str(number))).status for number in range(6)} == {200}
    assert other.calls


async def test_failing_fast_attracts_no_calls(gateway, engines):
    slow, quick = engines
    slow.hold_at, quick.script = 1, answers(400)
    gw = await gateway(*engines)
    for number in range(20):
        attempt = gw.chat(str(number), stream=True)
        await until(lambda attempt=attempt: attempt.received)
    assert len(slow.calls) >= 9


@pytest.mark.parametrize(
    "busy",
    [
        answers(529),
        streams(event({"error": {"message": "Model is overloaded", "http_status_code": 422}})),
    ],
)
async def test_overloaded_is_busy(gateway, engines, busy):
    engines[0].script = busy
    gw = await gateway(*engines)
    assert {(await gw.chat(str(n), stream=True)).text for n in range(9)} == {TEXT[:8]}
    assert (bool(engines[0].calls), await up(gw)) == (True, 2)


@pytest.mark.parametrize(
    "hint",
    [
        lambda: {"Retry-After": "0.4"},
        lambda: {"retry-after-ms": "400", "Retry-After": "100"},
        lambda: {"Retry-After": formatdate(time() + 1.5, usegmt=True)},
    ],
)
async def test_a_replica_is_left_alone_for_its_retry_after(gateway, engine, hint):
    gw = await gateway(engine)
    asked, engine.script = monotonic(), answers(429, headers=hint())
    assert (await gw.chat()).status == 429
    engine.script = None
    assert (await gw.chat("next")).status == 200
    assert (len(engine.calls), monotonic() - asked >= 0.4) == (2, True)


async def test_running_out_of_descriptors_blames_no_replica(gateway, engine, monkeypatch):
    loop, refused = asyncio.get_running_loop(), []
    connect = loop.create_connection

    async def exhausted(factory, host=None, port=None, **options):
        if port != engine.port:
            return await connect(factory, host, port, **options)
        refused.append(port)
        raise OSError(errno.EMFILE, "Too many open files")

    gw = await gateway(pool(engine, health={"interval": "10ms"}))
    with monkeypatch.context() as patch:
        patch.setattr(loop, "create_connection", exhausted)
        await engine.kill()  # only so that the open connections close
        await engine.start()
        assert (await gw.chat()).reason == "connections_full"
        await until(lambda: len(refused) > 20)
        assert await up(gw) == 1


@pytest.mark.parametrize("status", [400, 500])
async def test_a_call_that_reached_an_engine_counts(gateway, engine, status):
    engine.script = answers(status)
    gw = await gateway(engine, defaults={"limits": {"requests_per_minute": 5}})
    statuses = [(await gw.chat(str(number))).status for number in range(20)]
    assert statuses == [status] * 5 + [429] * 15


@pytest.mark.parametrize(
    ("path", "output"),
    [
        (CHAT, chunk("a")),
        (MESSAGES, typed("content_block_delta", delta={"text": "a"})),
        (RESPONSES, CREATED + typed("response.output_text.delta", delta="a")),
    ],
)
async def test_an_engines_reason_reaches_the_client_and_the_log(gateway, engine, path, output):
    error = {"message": "the grammar is stuck", "type": "api_error", "code": "stuck"}
    engine.script = streams(output, typed("error", error=error))
    gw = await gateway(engine)
    answer = await gw.post(path, chat(stream=True))
    assert (answer.broken, error.items() <= answer.events[-1]["error"].items()) == (True, True)
    assert (await until(lambda: gw.records))[0].limit == error["message"]
    if path == RESPONSES:
        failed = answer.events[-2]
        assert (failed["type"], failed["response"]["id"]) == ("response.failed", "r")
        assert failed["response"]["error"]["message"] == error["message"]


async def test_one_death_condemns_nobody_however_long_it_takes(gateway, engine):
    async def dying(call):
        engine.pages["/health"] = 503
        return await answers(500)(call)

    engine.script = dying
    gw = await gateway(engine)
    attempt = gw.chat()
    await engine.received(2)
    engine.script, engine.pages["/health"] = None, 200
    assert (await attempt).status == 200
