"""Sends a call's output to one client.

A stream that breaks ends twice over: with an error event, which the SDKs raise, and without the
HTTP body's closing chunk, so that even a client which ignores the event cannot take it for whole.
"""

import asyncio

from aiohttp import web

from gateway.api.errors import error_event
from gateway.calls.call import Line
from gateway.calls.output import AHEAD, Reply
from gateway.policy.reasons import Reason, Refusal, Refused
from gateway.wire.endpoints import Api
from gateway.wire.headers import Headers

AT_ONCE = 48 * 1024  # a body that cannot fill a transport, so that sending it never waits


async def relay(
    request: web.BaseRequest,
    reply: Reply,
    line: Line,
    api: Api | None,
    ours: Headers,
    patience: float,
) -> tuple[web.StreamResponse, Refusal | None]:
    """The response, and what broke it, if anything. A client gets `patience` seconds to read on."""
    headers = [*reply.headers, ("Idempotent-Replayed", "true")] if line.joined else reply.headers
    if reply.body is not None and len(reply.body) <= AT_ONCE:
        return web.Response(status=reply.status, headers=headers, body=reply.body), None
    response = web.StreamResponse(status=reply.status, headers=[*headers, *ours])
    if reply.body is None:
        response.headers["X-Accel-Buffering"] = "no"
    else:
        response.content_length = len(reply.body)
    await response.prepare(request)
    client = _Client(request, chunked="Transfer-Encoding" in response.headers, patience=patience)
    try:
        for start in range(0, len(reply.body or b""), AHEAD):
            client.write((reply.body or b"")[start : start + AHEAD])
            await client.drained()
        while not line.reader.complete:
            await line.reader.pour(client.write)
            await client.drained()
    except Refused as refused:
        client.break_off(refused.refusal, api)
        return response, refused.refusal
    return response, None


class _Client:
    """The body of a response, written without waiting, which aiohttp's own writer cannot do."""

    def __init__(self, request: web.BaseRequest, *, chunked: bool, patience: float) -> None:
        if request.transport is None:
            raise ConnectionResetError
        self._request = request
        self._protocol = request.protocol
        self._transport = request.transport
        self._chunked = chunked
        self._patience = patience

    def write(self, data: bytes) -> bool:
        """False if the client cannot take more now."""
        if self._transport.is_closing():
            return False
        self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)
        return not self._protocol.writing_paused

    async def drained(self) -> None:
        if self._transport.is_closing():
            raise ConnectionResetError
        if self._protocol.writing_paused:
            try:
                async with asyncio.timeout(self._patience):
                    await self._request.writer.drain()
            except TimeoutError:
                limit = f"timeouts.write={self._patience:g}s"
                raise Refused.because(Reason.SLOW_READER, limit) from None

    def break_off(self, refusal: Refusal, api: Api | None) -> None:
        if refusal.reason is Reason.SLOW_READER:
            self._transport.abort()
            return
        self.write(error_event(refusal, api))
        self._transport.close()
        if self._transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(self._patience, self._transport.abort)
