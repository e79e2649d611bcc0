"""Clients leave and replicas break at generated points. No answer is wrong, and nothing leaks."""

import asyncio
import random

import pytest

from tests.gateway.engine import TEXT
from tests.gateway.harness import both_states, pool, tenants


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@both_states
@pytest.mark.parametrize("seed", range(3))
async def test_every_cancellation_point_gives_everything_back(gateway, engines, seed):
    rng = random.Random(seed)
    limited = {"limits": {"concurrency": 6, "queued": 4, "tokens_per_minute": 10**6}}
    gw = await gateway(
        pool(*engines, max_concurrency=2, health={"failures": 1000}),
        queue={"max_requests": 5},
        tenants=tenants(a={"priority": "high", **limited}, b=limited, c={"coalesce": "off"}),
        defaults={"coalesce": {"grace": "5ms", "replay": "5ms"}, "retries": {"budget": 1}},
    )
    for engine in engines:

        async def unreliable(call, engine=engine):
            send, breaks = call.send, rng.random() < 0.2

            async def slowly(*parts):
                await turns(rng.randrange(4))
                if breaks and rng.random() < 0.3:
                    call.cut()
                await send(*parts)

            call.send = slowly
            await turns(rng.randrange(10))
            return await engine.answer(call)

        engine.script = unreliable
    whole = 0

    async def client():
        nonlocal whole
        for _ in range(25):
            length, stream = rng.randint(1, 6), rng.random() < 0.7
            key = rng.choice([None, f"{length}-{stream}"])
            attempt = gw.chat(
                key=rng.choice("abc"), idempotency=key, max_tokens=length, stream=stream
            )
            if rng.random() < 0.5:
                await turns(rng.randrange(40))
                await attempt.hang_up()
            elif (answer := await attempt).status != 200:
                assert answer.status in (429, 502, 503)
            elif answer.broken:
                assert TEXT.startswith(answer.text)
            else:
                assert answer.text == TEXT[:length]
                whole += 1

    await asyncio.gather(*(client() for _ in range(10)))
    assert whole  # the fixture checks the rest
