"""One record per attempt. It never holds a key, a prompt or a reply."""

from datetime import datetime

import msgspec

from gateway.telemetry.log_stream import STDOUT

_encode = msgspec.json.Encoder().encode


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    time: datetime
    """When it arrived."""
    request_id: str
    """The response's `x-request-id`: the client's own, if it sent a usable one."""
    path: str | None = None
    """Without the query."""
    tenant: str | None = None
    """Whose key it had."""
    priority: str | None = None
    """After any lowering by its endpoint or its caller."""
    model: str | None = None
    """As the request named it, up to 256 characters."""
    pool: str | None = None
    """Of its call, which may be a fallback."""
    call_id: str | None = None
    """The same for all attempts that joined one call."""
    outcome: str | None = None
    """`delivered`, `refused`, `failed`, `abandoned` by its client, `replica_error` (an engine's
    error, passed on) or `answered` (by the gateway itself)."""
    status: int | None = None
    """The HTTP status. A stream that fails halfway has 200."""
    reason: str | None = None
    """Why it was refused or failed, as in `x-tidegate-reason`."""
    limit: str | None = None
    """What refused it or made it wait, with its value; or the engine's reason for ending it."""
    joined: str | None = None
    """How it found a call that was already there: `key`, `orphan` or `replay`."""
    would: str | None = None
    """In observe mode, what enforcing would have done."""
    retry: int | None = None
    """The SDK's retry count."""
    replica: str | None = None
    """Of its call's last execution."""
    executions: int | None = None
    """Of its call. More than 1 after a failover."""
    wait: float | None = None
    """Seconds from its call's arrival to the first execution."""
    seconds: float | None = None
    """From its arrival to its end."""
    prompt_tokens: int | None = None
    """Of its call so far. A replay has none: of a call's lines, the last that has them counts."""
    output_tokens: int | None = None
    """Likewise."""
    estimated: bool | None = None
    """The engine did not give these counts, so they come from the text."""
    traceparent: str | None = None
    """The caller's header."""


def write(record: Record) -> None:
    """As a JSON line, to standard output."""
    STDOUT.add(_encode(record) + b"\n")
