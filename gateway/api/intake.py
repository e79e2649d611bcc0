"""From an HTTP request to an attempt. Bad input is refused here, cheapest check first."""

import asyncio
import re
from functools import partial
from weakref import WeakValueDictionary

from gateway.api.body import check_size, inflate, inflate_small, receive
from gateway.api.identity import identify
from gateway.calls.attempt import Attempt, Caller
from gateway.calls.output import CALL_BYTES, SLACK
from gateway.core import Core
from gateway.http.message import Request
from gateway.http.writer import Writer
from gateway.policy.account import PRIORITIES, Account, Priority
from gateway.policy.budget import Hold, Owner
from gateway.policy.reasons import Reason, Refused
from gateway.tasks import LARGE, off_loop_if_large
from gateway.wire import headers
from gateway.wire.endpoints import ENDPOINTS, Api
from gateway.wire.request import Summary, summarise

MAX_NAME = 1024  # characters of a model's name that are kept beside the body
_STORED_RESPONSE = re.compile(r"/v1/responses/([\w-]{1,128})(/input_items)?", re.ASCII)


class Intake:
    def __init__(self, core: Core) -> None:
        self._core = core
        # One large body at a time for each tenant and class, so that a flood delays only its own.
        self._turns = WeakValueDictionary[Owner, asyncio.Lock]()

    async def read(
        self, request: Request, writer: Writer, account: Account, credential: str, hold: Hold
    ) -> Attempt:
        policy, path = self._core.policy, request.path
        api, stored = _route(request.method, path)
        body = request.take() if request.complete else await self._receive(request, writer, hold)
        if (
            body
            and (encoding := request.headers.get("content-encoding", "identity").lower())
            != "identity"
        ):
            body = await self._inflate(body, encoding, hold)
        check_size(len(body), policy.limits)
        hold.require(len(body) + CALL_BYTES + SLACK)
        if len(body) <= LARGE:
            summary, caller = _examine(request, api, credential, body)
        else:
            async with self._turn(hold):
                examine = partial(_examine, request, api, credential)
                summary, caller = await off_loop_if_large(body, examine)
        principal = account.name if policy.tenants else credential
        pool, pinned = summary.model, None
        if (response := stored or summary.previous_response) is not None:
            pool, pinned = await self._home_of(principal, response)
        policy = self._core.policy  # it may have been reloaded meanwhile
        if len(policy.pools) == 1:
            pool = next(iter(policy.pools))
        elif pool is None or pool not in policy.pools:
            raise Refused.because(Reason.UNKNOWN_MODEL, "GET /v1/models lists them")
        query = request.query
        if not query.isascii():
            raise Refused.because(Reason.INVALID_REQUEST, "the query is not percent-encoded")
        return Attempt(
            account=account,
            principal=principal,
            priority=hold.owner[0],
            caller=caller,
            api=api,
            method=request.method,
            target=f"{path}?{query}" if query else path,
            headers=headers.for_replica(request.headers),
            credentials=[] if policy.tenants else headers.credentials(request.headers),
            body=body,
            summary=summary,
            pool=pool,
            hold=hold,
            pinned=pinned,
        )

    async def _home_of(self, principal: str, response: str) -> tuple[str, str]:
        binding = await self._core.state.binding(principal, response)
        if binding is None or binding not in self._core.fleet.members:
            raise Refused.because(Reason.UNKNOWN_RESPONSE)
        return binding

    async def _receive(self, request: Request, writer: Writer, hold: Hold) -> bytes:
        upload = Hold(self._core.resources.uploads, hold.owner, hold.on_evict)
        try:
            return await receive(request, writer, self._core.policy, upload, hold)
        finally:
            upload.release()

    async def _inflate(self, body: bytes, encoding: str, hold: Hold) -> bytes:
        if (inflated := inflate_small(body, encoding)) is not None:
            return inflated
        hold.require(len(body))
        async with self._turn(hold):
            return await inflate(body, encoding, self._core.policy.limits, hold)

    def _turn(self, hold: Hold) -> asyncio.Lock:
        return self._turns.setdefault(hold.owner, asyncio.Lock())


def priority_of(request: Request, account: Account) -> Priority:
    asked = request.headers.get("x-tidegate-priority", "").lower()
    if asked and asked not in PRIORITIES:
        raise Refused.because(Reason.INVALID_REQUEST, "x-tidegate-priority: high, normal or low")
    return account.priority(request.path, asked)


def _examine(request: Request, api: Api, credential: str, body: bytes) -> tuple[Summary, Caller]:
    kind, session = request.headers.get("content-type", ""), request.headers.get("x-session-id")
    summary = summarise(api, body, kind, session)
    summary.model = summary.model and summary.model[:MAX_NAME]
    return summary, identify(request, credential, body)


def _route(method: str, path: str) -> tuple[Api, str | None]:
    """A path's API, and the stored response that it names, if any."""
    if api := ENDPOINTS.get(path):
        if method != "POST":
            raise Refused.because(Reason.WRONG_METHOD, "use POST")
        return api, None
    if not (match := _STORED_RESPONSE.fullmatch(path)):
        raise Refused.because(Reason.UNKNOWN_PATH)
    if method not in ("GET", "DELETE"):
        raise Refused.because(Reason.WRONG_METHOD, "use GET or DELETE")
    return Api.OPAQUE, match[1]
