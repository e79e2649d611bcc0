"""From an HTTP request to an attempt. Bad input is refused here, cheapest check first."""

import asyncio
import contextlib
import re
import zlib

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.api.identity import identify
from gateway.calls.attempt import Attempt
from gateway.config.schema import Policy
from gateway.core import Core
from gateway.policy.account import PRIORITIES, Account
from gateway.policy.reasons import Reason, Refusal, Refused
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

    async def read(self, request: web.BaseRequest, account: Account, credential: str) -> Attempt:
        policy, path = self._core.policy, request.path
        api, stored = _route(request.method, path)
        asked = request.headers.get("x-tidegate-priority", "high").lower()
        if asked not in PRIORITIES:
            raise Refused.because(
                Reason.INVALID_REQUEST, "x-tidegate-priority: high, normal or low"
            )
        body = await self._read_body(request, policy)
        session = request.headers.get("x-session-id")
        summary = summarise(api, body, request.headers.get("Content-Type", ""), session)
        principal = account.name if policy.tenants else credential
        pool, pinned = summary.model, None
        if (response := stored or summary.previous_response) is not None:
            pool, pinned = await self._home_of(principal, response)
        policy = self._core.policy  # it may have been reloaded meanwhile
        if len(policy.pools) == 1:
            pool = next(iter(policy.pools))
        elif pool is None or pool not in policy.pools:
            raise Refused.because(Reason.UNKNOWN_MODEL, "GET /v1/models lists them")
        query = request.rel_url.raw_query_string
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

    async def _read_body(self, request: web.BaseRequest, policy: Policy) -> bytes:
        limits, content, parts, size = policy.limits, request.content, [], 0
        too_large = (request.content_length or 0) > limits.body
        if not too_large and request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        try:
            async with asyncio.timeout(None if content.is_eof() else policy.timeouts.upload):
                while not too_large and not content.at_eof():
                    parts.append(await content.readany())
                    size += len(parts[-1])
                    self._uploading[()] += len(parts[-1])
                    too_large = size > limits.body
                    if (
                        self._uploading[()] > max(limits.uploads, limits.body)
                        and not content.at_eof()
                    ):
                        raise Refused(
                            Refusal(Reason.UPLOADS_FULL, f"limits.uploads={limits.uploads}")
                        )
            body = b"" if too_large else b"".join(parts)
            if body and request.headers.get("Content-Encoding", "identity").lower() != "identity":
                body = await asyncio.to_thread(_inflate, body, limits.body)
        except TimeoutError:
            limit = f"timeouts.upload={policy.timeouts.upload:g}s"
            raise Refused.because(Reason.UPLOAD_TIMEOUT, limit) from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise Refused.because(
                Reason.INVALID_REQUEST, "the body is cut short or garbled"
            ) from None
        finally:
            self._uploading[()] -= size
        if too_large or len(body) > limits.body:
            raise Refused.because(Reason.BODY_TOO_LARGE, f"limits.body={limits.body}")
        return body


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
