"""From an HTTP request to an attempt. Bad input is refused here, cheapest check first."""

import asyncio
import contextlib
import re
import zlib

from gateway.api.identity import identify
from gateway.calls.attempt import Attempt
from gateway.config.schema import Limits, Policy
from gateway.core import Core
from gateway.http.message import Broken, Request
from gateway.http.writer import Writer
from gateway.policy.account import PRIORITIES, Account
from gateway.policy.reasons import Reason, Refused
from gateway.telemetry import families as m
from gateway.wire import headers
from gateway.wire.endpoints import ENDPOINTS, Api
from gateway.wire.request import summarise

_STORED_RESPONSE = re.compile(r"/v1/responses/([\w-]{1,128})(/input_items)?", re.ASCII)


class Intake:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._uploading = core.tally.samples[m.UPLOAD_BYTES]
        self._uploading[()] = 0

    async def read(
        self, request: Request, writer: Writer, account: Account, credential: str
    ) -> Attempt:
        policy, path = self._core.policy, request.path
        api, stored = _route(request.method, path)
        asked = request.headers.get("x-tidegate-priority", "").lower()
        if asked and asked not in PRIORITIES:
            raise Refused.because(
                Reason.INVALID_REQUEST, "x-tidegate-priority: high, normal or low"
            )
        body = request.take() if request.complete else await self._upload(request, writer, policy)
        if body and request.headers.get("content-encoding", "identity").lower() != "identity":
            body = await asyncio.to_thread(_inflate, body, policy.limits.body)
        _check_size(len(body), policy.limits)
        session = request.headers.get("x-session-id")
        summary = summarise(api, body, request.headers.get("content-type", ""), session)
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
            priority=account.priority(path, asked),
            caller=identify(request, credential, body),
            api=api,
            method=request.method,
            target=f"{path}?{query}" if query else path,
            headers=headers.for_replica(request.headers),
            credentials=[] if policy.tenants else headers.credentials(request.headers),
            body=body,
            summary=summary,
            pool=pool,
            pinned=pinned,
        )

    async def _home_of(self, principal: str, response: str) -> tuple[str, str]:
        binding = await self._core.state.binding(principal, response)
        if binding is None or binding not in self._core.fleet.members:
            raise Refused.because(Reason.UNKNOWN_RESPONSE)
        return binding

    async def _upload(self, request: Request, writer: Writer, policy: Policy) -> bytes:
        """Wait for a body that did not come with its headers."""
        limits, parts, size = policy.limits, [], 0
        declared = request.headers.get("content-length", "").lstrip("0")  # int() counts zeros too
        _check_size(int(declared or 0), limits)
        writer.invite_body()
        try:
            async with asyncio.timeout(policy.timeouts.upload):
                while True:
                    parts.append(part := request.take())
                    size += len(part)
                    self._uploading[()] += len(part)
                    _check_size(size, limits)
                    if request.complete:
                        return b"".join(parts)
                    if part and self._uploading[()] > max(limits.uploads, limits.body):
                        limit = f"limits.uploads={limits.uploads}"
                        raise Refused.because(Reason.UPLOADS_FULL, limit)
                    await request.news()
        except TimeoutError:
            limit = f"timeouts.upload={policy.timeouts.upload:g}s"
            raise Refused.because(Reason.UPLOAD_TIMEOUT, limit) from None
        except Broken:
            raise Refused.because(Reason.INVALID_REQUEST, "the body's chunks are garbled") from None
        finally:
            self._uploading[()] -= size


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.body:
        raise Refused.because(Reason.BODY_TOO_LARGE, f"limits.body={limits.body}")


def _inflate(body: bytes, limit: int) -> bytes:
    """At most one byte more than the limit."""
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # 32: with a gzip or a zlib header
    with contextlib.suppress(zlib.error):
        body = inflater.decompress(body, limit + 1)
        if len(body) > limit or (inflater.eof and not inflater.unused_data):
            return body
    raise Refused.because(Reason.INVALID_REQUEST, "Content-Encoding: one gzip or deflate stream")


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
