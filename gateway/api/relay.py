"""Sends a call's output to one client.

A stream that breaks ends twice over: with an error event, which the SDKs raise, and without the
HTTP body's closing chunk, so that even a client which ignores the event cannot take it for whole.
"""

from gateway.api.errors import error_event
from gateway.calls.call import Line
from gateway.calls.output import AHEAD, Reply
from gateway.http.writer import Writer
from gateway.policy.reasons import Reason, Refusal, Refused
from gateway.wire.endpoints import Api

AT_ONCE = 48 * 1024  # a body that cannot fill a transport, so that sending it never waits


async def relay(
    writer: Writer, reply: Reply, line: Line, api: Api | None, patience: float
) -> Refusal | None:
    """Returns what broke it, if anything. A client gets `patience` seconds to read on."""
    status, headers, body = reply
    if line.joined:
        writer.headers.append(("Idempotent-Replayed", "true"))
    if body is not None and len(body) <= AT_ONCE:
        writer.send(status, headers, body)
        return None
    try:
        if body is None:
            writer.headers.append(("X-Accel-Buffering", "no"))
            writer.begin(status, headers, None)
            while not line.reader.complete:
                await line.reader.pour(writer.write)
                await writer.drained(patience)
        else:
            writer.begin(status, headers, len(body))
            for start in range(0, len(body), AHEAD):
                writer.write(body[start : start + AHEAD])
                await writer.drained(patience)
    except TimeoutError:
        writer.close(patience=0)
        return Refusal(Reason.SLOW_READER, f"timeouts.write={patience:g}s")
    except Refused as refused:
        if any(name == "content-type" and "event-stream" in value for name, value in headers):
            transcript = line.call and line.call.transcript
            writer.write(error_event(refused.refusal, api, transcript and transcript.id))
        writer.close(0 if refused.refusal.reason is Reason.SLOW_READER else patience)
        return refused.refusal
    writer.end()
    return None
