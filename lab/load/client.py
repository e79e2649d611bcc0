"""A client that behaves like the OpenAI SDK at a small part of its cost, and records every call.

It sends the SDK's headers, times out on silence rather than on total time, and follows the SDK's
retry rules. Like the SDK it never retries a stream that has been handed to the caller; only a
disconnect that the scenario asks for is retried there, as an application would.
"""

import asyncio
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from typing import Self

import aiohttp

from lab.clock import Clock
from lab.load.apis import APIS
from lab.load.budget import Budget
from lab.load.prompts import Prompts
from lab.load.record import Failure, Record
from lab.load.replies import FIRST_OUTPUT, Outcome, judge, tokens_so_far
from lab.load.retries import pause_before_retry
from lab.scenario.call import Call

_REFUSALS = (408, 429, 503)  # smg reports a queue timeout as a 408
KEEP_ALIVE = 3  # under the 5 s after which engines close an idle connection


@dataclass(frozen=True)
class Hints:
    """What a front must be told beyond what a stock client sends."""

    headers: Callable[[Call], Mapping[str, str]] = lambda _: {}
    fields: Callable[[Call], Mapping[str, object]] = lambda _: {}
    release: str | None = (
        None  # the path to which the fields are sent when a session, or a lone call, ends
    )


@dataclass(slots=True)
class _Attempt:
    outcome: Outcome = "error"
    reason: str = ""
    status: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    final: bool = False  # the caller has the reply, or part of it


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


@dataclass
class Client:
    route: Callable[[Call], str]  # names the server for each attempt
    tenants: Mapping[str, Mapping[str, str]]  # each one's own headers
    prompts: Prompts
    seed: int = 0
    clock: Clock = field(default_factory=Clock)
    hints: Hints = field(default_factory=Hints)
    end: float = math.inf  # of the last phase
    on_first_token: Callable[[], object] = lambda: None

    async def __aenter__(self) -> Self:
        self._rng = Random(self.seed)
        self._budgets: dict[str, Budget] = {}  # by tenant
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept-encoding",),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def make(
        self, call: Call, due: float | None = None, until: float | None = None
    ) -> Record:
        """A call that is still open at `until` is hung up."""
        now = self.clock.now()
        due = now if due is None else due
        record = Record(call, lag=max(0, now - due))
        try:
            async with asyncio.timeout(None if until is None else self.clock.wall(until - now)):
                await self._attempts(record, due)
        except TimeoutError:
            record.outcome, record.latency = "unfinished", self.clock.now() - due
        if (call.ends_session or not call.session) and self.hints.release:
            url = self.route(call) + self.hints.release
            with suppress(aiohttp.ClientError):  # a front that has died is reported at the end
                (await self._http.post(url, json=self.hints.fields(call))).release()
        return record

    async def _attempts(self, record: Record, due: float) -> None:
        call, clock = record.call, self.clock
        body = self.prompts.body(call, **self.hints.fields(call))
        budget = None
        if call.retry_budget:
            budget = self._budgets.setdefault(call.tenant, Budget(call.retry_budget))
            budget.deposit(clock.now())
        while True:
            began = clock.now()
            attempt = await self._attempt(record, body, due)
            record.outcome, record.latency = attempt.outcome, clock.now() - due
            record.attempts += 1
            if record.delivered:
                return
            reason = attempt.reason or attempt.outcome
            record.failures.append(Failure(attempt.outcome, reason, clock.now() - began))
            if attempt.final or record.attempts == call.attempts:
                return
            retries, chance = record.attempts - 1, self._rng.random()
            pause = pause_before_retry(
                attempt.status, attempt.headers, retries, call.backoff, chance, clock.speedup
            )
            if pause is None or (budget and not budget.withdraw(clock.now())):
                return
            await clock.sleep(pause)

    def _headers(self, call: Call, retries: int) -> dict[str, str]:
        headers = {
            "content-type": "application/json",
            "x-stainless-retry-count": str(retries),
            "x-stainless-read-timeout": f"{self.clock.wall(call.timeout):g}",
            **self.tenants.get(call.tenant, {}),
            **self.hints.headers(call),
        }
        if call.key:
            headers["idempotency-key"] = call.key
        return headers

    async def _attempt(self, record: Record, body: bytes, due: float) -> _Attempt:
        call, attempt, wall = record.call, _Attempt(), self.clock.wall
        record.first_token = None
        disconnect = None if record.attempts else call.disconnect_after
        try:
            async with (
                asyncio.timeout(disconnect and wall(disconnect)),
                self._http.post(
                    self.route(call) + APIS[call.api].path,
                    data=body,
                    headers=self._headers(call, record.attempts),
                    timeout=aiohttp.ClientTimeout(sock_connect=5, sock_read=wall(call.timeout)),
                    allow_redirects=False,
                ) as response,
            ):
                status, headers = response.status, response.headers
                if status != 200:
                    await response.read()
                    reason = headers.get("x-tidegate-reason", f"HTTP {status}")
                    refused = status in _REFUSALS
                    return _Attempt("refused" if refused else "error", reason, status, headers)
                attempt.final = call.stream
                reply = await self._read(response, record, due)
        except aiohttp.ServerTimeoutError:
            attempt.outcome = "timeout"
        except aiohttp.ClientError:
            attempt.reason = "broken stream" if attempt.final else "connection"
        except TimeoutError:
            attempt.reason, attempt.final = "disconnected", False
        else:
            expected = self.prompts.expected(call)
            attempt.outcome, record.usage = judge(reply, call.stream, expected, call.api, call.n)
            attempt.final = True
        return attempt

    async def _read(self, response: aiohttp.ClientResponse, record: Record, due: float) -> bytes:
        call, reply, by_end = record.call, bytearray(), 0
        if not call.stream:
            return await response.read()
        try:
            while chunk := await response.content.readany():
                reply += chunk
                if (now := self.clock.now()) < self.end:
                    by_end = len(reply)
                if record.first_token is None and FIRST_OUTPUT.search(reply):
                    record.first_token = now - due
                    self.on_first_token()
        finally:
            if call.user is not None and self.clock.now() >= self.end:
                seen = bytes(reply[:by_end])
                record.streamed_by_end = tokens_so_far(seen, self.prompts.scripted, call.api)
        return bytes(reply)
