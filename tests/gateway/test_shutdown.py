"""An orderly end: nothing new is taken, and nothing accepted is dropped in silence."""

import asyncio
import signal
import sys

import aiohttp
import pytest
import yaml

from tests.gateway.engine import TEXT, answers
from tests.gateway.harness import CHAT, Attempt, both_states, chat, pool
from tests.gateway.waiting import free_port, until


@both_states
async def test_accepted_calls_finish_and_new_ones_are_refused(gateway, engine):
    engine.hold_at = 2
    gw = await gateway(pool(engine, max_concurrency=1))
    running = await gw.chat("running", stream=True, idempotency="k").heard()
    waiting = gw.chat("waiting")
    await gw.shows(queued=1)
    stopped = gw.stop()
    await gw.shows(ready=False)
    assert [(await gw.get(path)).status for path in ("/health", "/ready")] == [200, 503]
    refused = await gw.chat("new")
    assert (refused.status, refused.reason) == (503, "shutting_down")
    assert (refused.headers["Retry-After"], refused.headers["Connection"]) == ("1", "close")
    retry = await gw.chat("running", stream=True, idempotency="k").heard()
    engine.release()
    assert [(await attempt).text for attempt in (running, waiting, retry)] == [TEXT[:8]] * 3
    await stopped


@both_states
async def test_what_is_left_at_the_deadline_ends_with_an_error(gateway, engine):
    engine.hold_at = 2
    gw = await gateway(pool(engine, max_concurrency=1), timeouts={"shutdown": "50ms"})
    running, waiting = await gw.chat(stream=True).heard(), gw.chat()
    await gw.shows(queued=1)
    await gw.stop()
    assert ((await running).broken, (await running).reason) == (True, "shutting_down")
    assert ((await waiting).status, (await waiting).reason) == (503, "shutting_down")


class Process:
    """`tidegate serve`, with everything that it prints."""

    def __init__(self, file, session):
        self.url, self.admin_url = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.output = bytearray()
        self._file, self.http = file, session

    async def start(self, *prelude, admin=None, **sections):
        admin = {"listen": self.admin_url[7:], **(admin or {})}
        self._file.write_text(yaml.safe_dump({"listen": self.url[7:], "admin": admin, **sections}))
        code = ";".join([*prelude, "from gateway.cli import main", "main()"])
        self.child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", code, "serve", "--config", str(self._file)),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        self.ended = asyncio.create_task(self._listen())
        await self.says(b"serving clients")

    async def says(self, words):
        await until(lambda: words in self.output)

    def chat(self, prompt="hi", key="none", **fields):
        headers, body = {"Authorization": f"Bearer {key}"}, chat(prompt, **fields)
        return Attempt(lambda: self.http.post(self.url + CHAT, json=body, headers=headers))

    async def _listen(self):
        while data := await self.child.stdout.read(65536):
            self.output += data
        return await self.child.wait()


@pytest.fixture
async def process(tmp_path):
    async with aiohttp.ClientSession() as session:
        process = Process(tmp_path / "policy.yaml", session)
        yield process
        if process.child.returncode is None:
            process.child.kill()
        await process.ended


async def test_sighup_reloads_sigterm_drains_and_a_second_one_does_not_wait(process, engine):
    engine.hold_at = 2
    await process.start(pools={"m": pool(engine)})
    finishes, lingers = [await process.chat(stream=True).heard() for _ in range(2)]
    process.child.send_signal(signal.SIGHUP)
    await process.says(b"reloaded")
    process.child.terminate()
    await process.says(b"finishing 2 open attempts")
    engine.calls[0].release()
    assert (await finishes).text == TEXT[:8]
    process.child.terminate()
    assert (await lingers).reason == "shutting_down"
    assert await process.ended == 0
    assert b"Traceback" not in process.output


async def test_no_key_or_prompt_is_ever_printed_or_shown(process, new_engine):
    engine = await new_engine(key="SECRET-upstream")
    await process.start(
        "import logging; logging.basicConfig(level=logging.DEBUG)",
        admin={"token": "SECRET-admin"},
        redis={"url": f"redis://:SECRET-redis@127.0.0.1:{(await new_engine()).port}"},
        pools={"m": pool(engine, api_key="SECRET-upstream")},
        tenants={"a": {"keys": ["SECRET-tenant"], "max_wait": "50ms"}},
    )
    shown = [await process.chat("SECRET-prompt", key) for key in ("SECRET-tenant", "SECRET-wrong")]
    engine.script = answers(500)
    shown.append(await process.chat("SECRET-prompt", "SECRET-tenant", stream=True))
    await engine.kill()
    shown.append(await process.chat("SECRET-prompt", "SECRET-tenant"))
    assert [answer.status for answer in shown] == [200, 401, 500, 503]
    token = {"Authorization": "Bearer SECRET-admin"}
    for path in ("/status", "/metrics"):
        url = process.admin_url + path
        shown.append(await Attempt(lambda url=url: process.http.get(url, headers=token)))
    for url in (process.url, process.admin_url):
        reader, writer = await asyncio.open_connection(*url[7:].split(":"))
        writer.write(b"GET / HTTP/1.1\r\nAuthorization : Bearer SECRET-tenant\r\n\r\n")
        assert b"400" in await reader.readline()
        writer.close()
    process.child.terminate()
    await process.ended
    assert process.output.count(b'"request_id"') == 4
    assert b"SECRET" not in process.output
    assert not any(b"SECRET" in answer.body or "SECRET" in str(answer.headers) for answer in shown)
