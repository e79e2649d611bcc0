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
    if reply.body is not None and len(reply.body) <= AHEAD:
        return web.Response(status=reply.status, headers=headers, body=reply.body), None
    response = web.StreamResponse(status=reply.status, headers=[*headers, *ours])
    if reply.body is None:
        response.headers["X-Accel-Buffering"] = "no"
    else:
        response.content_length = len(reply.body)
    await response.prepare(request)
    try:
        for start in range(0, len(reply.body or b""), AHEAD):
            await _send(request, (reply.body or b"")[start : start + AHEAD], patience)
        while reply.body is None and (data := await line.reader.read()):
            await _send(request, data, patience)
    except Refused as refused:
        await _break_off(request, refused.refusal, api, patience)
        return response, refused.refusal
    return response, None


async def _send(request: web.BaseRequest, data: bytes, patience: float) -> None:
    await request.writer.write(data, drain=False)  # type: ignore[call-arg]
    if request.protocol.writing_paused:
        try:
            async with asyncio.timeout(patience):
                await request.writer.drain()
        except TimeoutError:
            raise Refused.because(Reason.SLOW_READER, f"timeouts.write={patience:g}s") from None


async def _break_off(
    request: web.BaseRequest, refusal: Refusal, api: Api | None, patience: float
) -> None:
    if (transport := request.transport) is None:
        return
    if refusal.reason is Reason.SLOW_READER:
        transport.abort()
        return
    await request.writer.write(error_event(refusal, api), drain=False)  # type: ignore[call-arg]
    transport.close()
    if transport.get_write_buffer_size():
        asyncio.get_running_loop().call_later(patience, transport.abort)
