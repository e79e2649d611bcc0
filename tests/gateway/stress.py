"""Floods a gateway that has 2 GiB of address space, 1,024 descriptors and default settings.

`python -m tests.gateway.stress [FLOOD...]` prints, for each flood from a low tenant, the peak RSS,
the longest turn of the event loop, and how a high tenant's calls fared meanwhile. The engine and
the high caller are processes of their own, so that sending the flood delays neither.
"""

import asyncio
import contextlib
import gzip
import json
import multiprocessing
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from compression import zstd
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from tests.gateway.fleet.support import Process
from tests.gateway.harness import CHAT, chat, pool, tenants
from tests.gateway.raw import head
from tests.gateway.redis_server import RedisServer
from tests.gateway.waiting import free_port

MiB = 2**20
HOLD = 4  # seconds for which the engine runs a flood's call, and its client reads nothing
LOW = {"x-api-key": "low"}
LIMITS = "ulimit -n 1024; ulimit -v 2097152"
FORM = {"Content-Type": "multipart/form-data; boundary=b", "Content-Encoding": "gzip"}
METRICS = """vllm:num_requests_running 0
vllm:num_requests_waiting 0
vllm:kv_cache_usage_perc 0
vllm:cache_config_info{kv_cache_size_tokens="1000000000"} 1
"""  # so roomy that only the gateway is short of anything
# Loaded by the gateway's interpreter. CPU time leaves out what other processes take from it.
STALL_METER = """
import asyncio, os, time, uvloop
run = uvloop.run
async def meter():
    file, wall, cpu = os.open(os.environ["STALLS"], os.O_WRONLY | os.O_CREAT), 0, 0
    await asyncio.sleep(1)
    while True:
        before = time.monotonic(), time.process_time()
        await asyncio.sleep(0.002)
        wall = max(wall, time.monotonic() - before[0])
        cpu = max(cpu, time.process_time() - before[1])
        os.pwrite(file, b"%9.0f%9.0f" % (wall * 1000, cpu * 1000), 0)
async def metered(main):
    task = asyncio.create_task(meter())
    await main
uvloop.run = lambda main: run(metered(main))
"""


def answer(size):
    message = {"role": "assistant", "content": "a" * size}
    return json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()


def run_engine(port):
    answers = {size: answer(size) for size in (8, 2 * MiB, 15 * MiB, 30 * MiB)}

    async def handle(request):
        async for _ in request.content.iter_any():
            pass
        await asyncio.sleep(float(request.headers.get("x-wait", 0)))
        if request.method == "GET":
            return web.Response(text=METRICS)
        if "x-blank" in request.headers:
            return web.Response(body=b"\n" * 8 * MiB + ENDING, content_type="text/event-stream")
        body = answers[int(request.headers.get("x-size", 8))]
        return web.Response(body=body, content_type="application/json")

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, host="127.0.0.1", port=port, print=None, backlog=4096)


ENDING = b'data: {"choices":[{"delta":{"content":"a"},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'


def call_as_high(url, stop, results):
    """Twenty calls a second, each on a new connection."""

    async def call(http):
        sent = time.monotonic()
        try:
            async with http.post(url + CHAT, json=chat(), headers={"x-api-key": "high"}) as reply:
                await reply.read()
                return reply.status, time.monotonic() - sent
        except aiohttp.ClientError:
            return 0, time.monotonic() - sent

    async def main():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http:
            calls = []
            while not stop.is_set():
                calls.append(asyncio.create_task(call(http)))
                await asyncio.sleep(0.05)
            results.put(await asyncio.gather(*calls))

    asyncio.run(main())


async def send(gateway, *parts, unread=0, silent=False):
    """The status and reason of the answer, of which only the head is read, after `unread` s."""
    loop = asyncio.get_running_loop()
    with socket.socket() as client:
        client.setblocking(False)
        try:
            await loop.sock_connect(client, ("127.0.0.1", int(gateway.url.rpartition(":")[2])))
            for part in parts:
                await loop.sock_sendall(client, part)
            await asyncio.sleep(unread)
            reply = await asyncio.wait_for(loop.sock_recv(client, 1024), HOLD if silent else 60)
            await asyncio.sleep(unread)
        except (OSError, TimeoutError) as error:
            return "open" if isinstance(error, TimeoutError) else "closed"
    reason = re.search(rb"x-tidegate-reason: (\w+)", reply)
    return (reason[1] if reason else reply[9:12]).decode() or "closed"


def many(count, gateway, body, headers, path=CHAT, **options):
    start = head(len(body), LOW | headers, path)
    return asyncio.gather(*(send(gateway, start, body, **options) for _ in range(count)))


def image(size):
    url = "data:image/png;base64," + "A" * size
    return json.dumps(chat([{"type": "image_url", "image_url": {"url": url}}])).encode()


def small(**fields):
    return json.dumps(chat(**fields)).encode()


async def replays(gateway, owner, keys):
    for key in set(keys):
        await many(1, owner, small(), {"Idempotency-Key": key, "x-size": 15 * MiB})
    await asyncio.sleep(1)
    owner.process.terminate()
    await owner.ended()
    await asyncio.sleep(1.5)
    floods = (many(1, gateway, small(), {"Idempotency-Key": key}, unread=HOLD) for key in keys)
    return [outcome for [outcome] in await asyncio.gather(*floods)]


async def followers(gateway, owner):
    headers = {"Idempotency-Key": "k", "x-size": 2 * MiB, "x-wait": 2}
    first = many(1, owner, small(), headers)
    await asyncio.sleep(0.5)
    return await many(60, gateway, small(), headers, unread=2) + await first


async def crowd(gateway):
    """Clients that call again at once, or after a second if they are refused."""
    outcomes, end = [], time.monotonic() + 10

    async def client(http):
        while time.monotonic() < end:
            headers = {"x-api-key": "low", "x-wait": "1"}
            try:
                async with http.post(gateway.url + CHAT, json=chat(), headers=headers) as reply:
                    await reply.read()
                outcomes.append(reply.headers.get("x-tidegate-reason", str(reply.status)))
            except aiohttp.ClientError:
                outcomes.append("closed")
            await asyncio.sleep(outcomes[-1] != "200")

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.gather(*(client(http) for _ in range(1200)))
    return outcomes


def zipped(count, gateway, body, **headers):
    return many(count, gateway, gzip.compress(body), {"Content-Encoding": "gzip"} | headers)


def raw(count, gateway, *parts):
    return asyncio.gather(*(send(gateway, *parts, silent=True) for _ in range(count)))


SLOW = {"x-wait": HOLD}
FIELD = b'--b\r\nContent-Disposition: form-data; name="model"\r\n'
LONG_HEADERS = b"GET / HTTP/1.1\r\n" + b"".join(
    b"h%d: %b\r\n" % (n, b"a" * 8000) for n in range(125)
)
FLOODS = {
    "gzip": lambda g: zipped(100, g, image(31 * MiB), **SLOW),
    "zstd": lambda g: many(
        100, g, zstd.compress(image(31 * MiB)), SLOW | {"Content-Encoding": "zstd"}
    ),
    "images": lambda g: many(75, g, image(30 * MiB), SLOW),
    "prompts": lambda g: many(75, g, small(prompt="a b " * 7 * MiB, stream=True), SLOW),
    "unread": lambda g: many(70, g, small(), {"x-size": 30 * MiB}, unread=HOLD),
    "uploads": lambda g: raw(32, g, head(32 * MiB, LOW), bytes(32 * MiB - 1)),
    "headers": lambda g: raw(300, g, LONG_HEADERS),
    "idle": lambda g: raw(1100, g),
    "crowd": crowd,
    "form": lambda g: many(
        4, g, gzip.compress(FIELD * (32 * MiB // len(FIELD))), FORM, "/v1/audio/transcriptions"
    ),
    "spaces": lambda g: zipped(4, g, b'{"prompt":[' + b" " * 31 * MiB + b"]}"),
    "blanks": lambda g: many(4, g, small(stream=True), {"x-blank": 1}, unread=1),
}
SHARED_FLOODS = {
    "replay": lambda g, owner: replays(g, owner, ["k"] * 80),
    "replays": lambda g, owner: replays(g, owner, [f"k{n % 16}" for n in range(80)]),
    "followers": followers,
}


async def measure(name, folder, engine_port):
    policy = {
        "pools": {"m": pool(f"http://127.0.0.1:{engine_port}")},
        "tenants": tenants(high={"priority": "high"}, low={"priority": "low"}),
    }
    (folder / "sitecustomize.py").write_text(STALL_METER)
    metered = f"{LIMITS}; export PYTHONPATH={folder}:{Path.cwd()} STALLS={folder}/{name}"
    async with contextlib.AsyncExitStack() as stack:
        others = []
        if name in SHARED_FLOODS:
            stack.callback((redis := RedisServer(folder).start()).kill)
            policy["redis"] = {"url": redis.url}
            others.append(await stack.enter_async_context(Process(folder, policy, before=LIMITS)))
            await others[0].serving()
        gateway = await stack.enter_async_context(Process(folder, policy, before=metered))
        await gateway.serving()
        stop, results = multiprocessing.Event(), multiprocessing.Queue()
        multiprocessing.Process(
            target=call_as_high, args=(gateway.url, stop, results), daemon=True
        ).start()
        await asyncio.sleep(2)
        outcomes = Counter(await (FLOODS | SHARED_FLOODS)[name](gateway, *others))
        stop.set()
        high = await asyncio.to_thread(results.get)
        status = Path(f"/proc/{gateway.process.pid}/status").read_text()
        peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) // 1024
        wall, cpu = (folder / name).read_text().split()
        print(
            f"{name}: {peak} MiB; longest turn {wall} ms ({cpu} ms of CPU);"
            f" high {sum(status == 200 for status, _ in high)}/{len(high)},"
            f" slowest {max(seconds for _, seconds in high) * 1000:.0f} ms; {dict(outcomes)}"
        )
        for line in re.findall(r"^.* (?:ERROR|is failing|Redis).*$", gateway.log, re.M)[:3]:
            print(" ", line)


def main():
    port = free_port()
    multiprocessing.Process(target=run_engine, args=(port,), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or FLOODS | SHARED_FLOODS:
            uvloop.run(measure(name, Path(folder), port))


if __name__ == "__main__":
    main()
