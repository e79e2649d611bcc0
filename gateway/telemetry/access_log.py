"""One record per attempt. It never holds a key, a prompt or a reply."""

import asyncio
import contextlib
import sys
from datetime import datetime

import msgspec

FLUSH_EVERY = 0.1
MAX_PENDING = 16 * 2**20  # bytes; beyond it lines are dropped, since logging must not stall calls


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    time: datetime
    """When it arrived."""
    request_id: str
    path: str | None = None
    tenant: str | None = None
    priority: str | None = None
    pool: str | None = None
    call_id: str | None = None
    outcome: str | None = None
    status: int | None = None
    reason: str | None = None
    limit: str | None = None
    """What refused it or made it wait, with its value."""
    joined: str | None = None
    would: str | None = None
    retry: int | None = None
    replica: str | None = None
    executions: int | None = None
    wait: float | None = None
    seconds: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    traceparent: str | None = None


class AccessLog:
    """Writes records to standard output as JSON lines, from a thread."""

    def __init__(self) -> None:
        self.dropped = 0
        self._encode = msgspec.json.Encoder().encode
        self._pending = bytearray()

    def add(self, record: Record) -> None:
        if len(self._pending) < MAX_PENDING:
            self._pending += self._encode(record) + b"\n"
        else:
            self.dropped += 1

    async def run(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_EVERY)
            await self.flush()

    async def flush(self) -> None:
        if self._pending:
            lines, self._pending = self._pending, bytearray()
            await asyncio.to_thread(_write, lines)


def _write(lines: bytearray) -> None:
    """In pieces that a pipe takes whole, so that workers' lines do not run into each other."""
    start = 0
    with contextlib.suppress(OSError):
        while start < len(lines):
            end = lines.rfind(b"\n", start, start + 4096) + 1 or lines.index(b"\n", start) + 1
            sys.stdout.buffer.write(lines[start:end])
            sys.stdout.buffer.flush()
            start = end
