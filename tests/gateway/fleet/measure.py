"""The figures of docs/redis.md, by hand: `python -m tests.gateway.fleet.measure`.

Gateways, a mock engine and the load share this process. Redis is a real one, in its own.
"""

import asyncio
import contextlib
import gc
import itertools
import logging
import tempfile
import time

import redis.asyncio
import uvloop

from tests.gateway.engine import Engine
from tests.gateway.fleet.support import united
from tests.gateway.harness import Gateway, pool
from tests.gateway.redis_server import RedisServer

SECONDS, RATE, CALL = 3, 200, 0.05
LIMITED = {"limits": {"concurrency": 10**4, "requests_per_minute": 10**6}}
numbers = itertools.count()


@contextlib.asynccontextmanager
async def fleet(size, cap=None, **sections):
    async with contextlib.AsyncExitStack() as stack:
        server = RedisServer(stack.enter_context(tempfile.TemporaryDirectory())).start()
        stack.callback(server.kill)
        engine = await Engine().start()
        stack.push_async_callback(engine.kill)

        async def slowly(call):
            await asyncio.sleep(CALL)
            return await engine.answer(call)

        engine.script = slowly
        settings = {"listen": "127.0.0.1:0", "admin": {"listen": "127.0.0.1:0"}}
        settings |= {"access_log": False, "redis": {"url": server.url}} | sections
        settings["pools"] = {"m": pool(engine, max_concurrency=cap)}
        gateways = [await Gateway(settings).start() for _ in range(size)]
        for gateway in gateways:
            stack.push_async_callback(gateway.close)
        await united(*gateways)
        yield server, engine, gateways


async def call(gateway, keyed):
    number, began = str(next(numbers)), time.monotonic()
    answer = await gateway.chat(number, idempotency=number if keyed else None, stream=True)
    return answer.status, time.monotonic() - began


async def load(gateways, *, keyed=False, backlog=0):
    """A steady rate, after so many at once. Returns each call's status and seconds."""
    turns, began = itertools.cycle(gateways), time.monotonic()
    calls = [asyncio.create_task(call(next(turns), keyed)) for _ in range(backlog)]
    for number in range(SECONDS * RATE):
        await asyncio.sleep(began + number / RATE - time.monotonic())
        calls.append(asyncio.create_task(call(next(turns), keyed)))
    return await asyncio.gather(*calls)


async def cost(server, gateways, work):
    """Commands sent, Redis's CPU seconds, seconds, and what `work` returns."""
    async with redis.asyncio.from_url(server.url) as client:

        async def reading():
            info = await client.info("cpu")
            commands = sum(gateway.core.state.commands for gateway in gateways)
            return commands, info["used_cpu_sys"] + info["used_cpu_user"], time.monotonic()

        before, result = await reading(), await work
        return *(new - old for new, old in zip(await reading(), before, strict=True)), result


async def per_call(name, *, keyed=False, backlog=0, **sections):
    async with fleet(3, **sections) as (server, _, gateways):
        work = load(gateways, keyed=keyed, backlog=backlog)
        commands, cpu, _, calls = await cost(server, gateways, work)
    assert {status for status, _ in calls} == {200}
    print(f"{name}: {commands / len(calls):.1f} commands, {cpu / len(calls) * 1e6:.0f} us a call")


async def standing(size):
    async with fleet(size, cap=1) as (server, engine, gateways):
        engine.hold_at = 0
        for name in ("idle", "calls waiting"):
            commands, cpu, seconds, _ = await cost(server, gateways, asyncio.sleep(2))
            each = commands / seconds / size
            print(f"{size} gateways, {name}: {each:.0f} commands/s each, {cpu / seconds:.1%} CPU")
            for gateway in gateways * 2:
                gateway.chat(str(next(numbers)))
            await asyncio.sleep(0.3)


async def outage(name):
    async with fleet(3, defaults=LIMITED) as (server, _, gateways):
        calls = asyncio.create_task(load(gateways, keyed=True))
        await asyncio.sleep(1)
        if name == "flushed":
            async with redis.asyncio.from_url(server.url) as client:
                await client.flushall()
        elif name != "healthy":
            (server.freeze if name == "frozen" else server.kill)()
            await asyncio.sleep(1)
            await (server.restart() if name == "killed" else asyncio.to_thread(server.thaw))
        statuses, seconds = zip(*await calls, strict=True)
    failed, longest = len(statuses) - statuses.count(200), (max(seconds[RATE:]) - CALL) * 1000
    print(f"Redis {name}: {failed} of {len(statuses)} failed, slowest took {longest:.0f} ms extra")


async def main():
    logging.disable()
    gc.disable()  # its pauses would be taken for waits
    await per_call("plain")
    await per_call("keyed", keyed=True)
    await per_call("limited", defaults=LIMITED)
    await per_call("queued under max_concurrency", cap=10, backlog=30)
    for size in (3, 12):
        await standing(size)
    for name in ("healthy", "frozen", "killed", "flushed"):
        await outage(name)


if __name__ == "__main__":
    uvloop.run(main())
