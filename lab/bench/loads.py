"""Load in exact amounts. Every call is answered and every chunk has arrived before a load returns,
so no work in flight is left out of a count. A reply with the wrong status fails the benchmark.
"""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

import aiohttp
import msgspec

from lab.bench.rig import Front, Rig
from lab.fleet.replicas import MODEL
from lab.load.client import bearer
from lab.load.prompts import Prompts
from lab.scenario.call import Call
from lab.tasks import together

CHAT = "/v1/chat/completions"
CONNECTIONS = 32
BATCH = 200  # streams that get a token in each of the stub's 50 steps a second
SMALL, LARGE = 200, 100_000  # bytes of prompt
PATIENCE = 120
_SCRIPT = Path(__file__).with_name("programs") / "calls.lua"


def chat(opening: str, size: int, *, stream: bool = False) -> bytes:
    return Prompts(MODEL, scripted=False).body(Call(opening, size, 1024, stream=stream))


@dataclass(frozen=True)
class Calls:
    """Unstreamed calls from wrk. An `@` stands for a name that is new in every call."""

    rig: Rig
    front: Front
    size: int = SMALL
    opening: str = "@"
    idempotency_key: str = ""
    status: int = 200
    keys: Sequence[str] = ()  # in place of all the front's

    async def run(self, rounds: int) -> int:
        """So many calls on each connection. Returns their number."""
        front, calls = self.front, rounds * CONNECTIONS
        body = self.rig.others.folder / "body.json"
        body.write_bytes(chat(self.opening, self.size))
        argv = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{PATIENCE}", f"-s{_SCRIPT}", front.url + CHAT]
        argv += ["--", secrets.token_hex(4), str(calls), str(body), self.idempotency_key]
        wrk = self.rig.others.command("wrk", [*argv, *(self.keys or front.keys)])
        while wrk.alive and front.child.alive:
            await asyncio.sleep(0.01)
        try:
            statuses = msgspec.json.decode(
                wrk.log.read_text().splitlines()[-1], type=dict[int, int]
            )
        except msgspec.DecodeError, IndexError:
            raise front.child.failure(f"left calls unanswered; see {wrk.log}") from None
        # A tenant that is being refused gets one call a minute through.
        if statuses.get(self.status, 0) < calls - (self.status != 200):
            raise front.child.failure(f"should have answered {self.status}, but gave {statuses}")
        return calls


class Streams:
    """Streams that stay open, and get tokens only when asked to."""

    def __init__(self, rig: Rig, front: Front) -> None:
        self._rig, self.front = rig, front
        self._numbers = count()
        self._readers: list[asyncio.Task[None]] = []
        self._events = 0
        self._ended = ""

    def send(self, streams: int) -> None:
        """Make the calls, and wait for nothing."""
        self._readers += [asyncio.create_task(self._read()) for _ in range(streams)]

    async def open(self, streams: int) -> None:
        """Until each has its first token."""
        for done in range(0, streams, BATCH):
            self.send(wave := min(BATCH, streams - done))
            await self._until(self._events + wave)

    async def run(self, steps: int) -> int:
        """Relay so many of the stub's steps. Returns the number of chunks."""
        url = f"{self.front.stub}/step?batch={BATCH}&steps={steps}"
        await together([self._until(self._events + steps * BATCH), self._order(url)])
        return steps * BATCH

    def check(self) -> None:
        if self._ended:
            raise self.front.child.failure(f"ended a stream: {self._ended}")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for reader in self._readers:
            reader.cancel()
        await asyncio.gather(*self._readers, return_exceptions=True)

    async def _order(self, url: str) -> None:
        async with self._rig.http.post(url, raise_for_status=True):
            pass

    async def _until(self, events: int) -> None:
        try:
            async with asyncio.timeout(PATIENCE):
                while self._events < events:
                    self.check()
                    await asyncio.sleep(0.005)
        except TimeoutError:
            raise self.front.child.failure(f"lost {events - self._events} chunks") from None

    async def _read(self) -> None:
        front, number = self.front, next(self._numbers)
        headers = bearer(front.keys[number % len(front.keys)])
        headers["content-type"] = "application/json"
        body = chat(f"stream-{number}", SMALL, stream=True)
        try:
            async with self._rig.http.post(front.url + CHAT, data=body, headers=headers) as reply:
                tail = b""
                while chunk := await reply.content.readany():
                    *events, tail = (tail + chunk).split(b"\n\n")
                    self._events += len(events)
                self._ended = f"HTTP {reply.status} {tail.decode(errors='replace')}"
        except aiohttp.ClientError as error:
            self._ended = repr(error)
