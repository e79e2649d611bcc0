"""A call, and an attempt's line to it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from gateway.calls.attempt import Attempt, Caller
from gateway.calls.output import Output, Reader
from gateway.config.tenants import Coalesce
from gateway.policy.health import Health
from gateway.policy.ticket import Flight, Ticket
from gateway.wire.replies import Transcript
from gateway.wire.usage import Usage

type Joined = Literal["key", "orphan", "replay"]


@dataclass(slots=True, eq=False)
class Call:
    id: str
    request: Attempt
    """The attempt that opened it."""
    ticket: Ticket
    output: Output
    coalesce: Coalesce | None
    """None once no retry can join it."""
    attempts: int
    """The number of its newest attempt, as its client would count."""

    transcript: Transcript | None = None
    flight: Flight | None = None
    """The execution that has been granted and has not landed."""
    flown: Flight | None = None
    """The last one that was sent."""
    model: object = None
    """What a replica must be serving to continue its stream."""
    executions: int = 0
    reached: int = 0
    """Those that an engine has been given."""
    unseen_output: int = 0
    """Tokens that were probably generated for it, if it was abandoned before its reply."""
    suspected: tuple[Health, ...] = ()
    """Of replicas that have failed it, perhaps by its own fault."""
    crashes: int = 0
    """Replicas that have died under this request, in earlier calls too."""
    waited: float | None = None
    """Seconds from its arrival to its first execution."""
    first_output: float | None = None
    last_output: float | None = None
    fell_back: bool = False
    """It has been counted as moved to another pool."""
    on_time: bool = True
    ended: bool = False
    delivered: bool = False
    written_off: bool = False
    logged: bool = False
    task: asyncio.Task[None] | None = None
    turn: asyncio.Future[None] | None = None
    timer: asyncio.TimerHandle | None = None
    """Ends its grace, or its time on the shelf."""

    @property
    def succeeded(self) -> bool:
        reply = self.output.reply
        return self.ended and not self.output.error and reply is not None and reply.status < 300

    @property
    def said_all(self) -> bool:
        """Its stream has given its finish, whatever becomes of the connections after that."""
        return self.output.reply is not None and bool(self.transcript and self.transcript.whole)

    @property
    def usage(self) -> Usage | None:
        """What quotas, fair shares, logs and metrics count. None if no engine saw the call."""
        reply, error = self.output.reply, self.output.error
        if not self.reached:
            return None
        failed = reply.status >= 300 if reply else error is not None and not self.ticket.orphan
        if failed or self.transcript is None or self.request.method != "POST":
            return Usage(0, 0)
        usage = self.transcript.meter.usage(self.ticket.prompt)
        return usage if reply else Usage(usage.prompt, self.unseen_output, estimated=True)

    def usage_to_log(self) -> Usage | None:
        """None once its final usage has been logged, so that a replay is not new usage."""
        if self.logged:
            return None
        self.logged = self.ended or self.said_all
        return self.usage

    def shrink(self) -> None:
        """An ended call may be kept for long, and only its output counts against the limits."""
        request = self.request
        request.body, request.target, request.headers, request.credentials = b"", "", [], []
        request.summary.removals = request.summary.usage_options = None
        request.summary.model, request.summary.demand.prefix = None, ()
        if self.transcript is not None:
            self.transcript.text, self.transcript.first_chunk = None, b""


@dataclass(slots=True, eq=False)
class Line:
    """An attempt's connection to its call. It is hung up exactly once."""

    reader: Reader
    caller: Caller
    call_id: str
    joined: Joined | None
    on_hang_up: Callable[[Line], None]
    call: Call | None = None
    """None if the call lives on another gateway, or is only a stored result."""
    timer: asyncio.TimerHandle | None = field(default=None, repr=False)

    def hang_up(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
        reader, call = self.reader, self.call
        if call and call.said_all and reader.position == call.output.size and not reader.error:
            reader.complete = True  # clients leave at the last event, before the body has ended
        reader.close()
        self.on_hang_up(self)
