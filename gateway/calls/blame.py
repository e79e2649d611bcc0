"""Whose fault a failed execution is. Retries, ejection and the client's error all follow from it.

| Blame    | Run again | Counts against the replica          | The client gets, at worst |
|----------|-----------|-------------------------------------|---------------------------|
| CLIENT   | no        | no                                  | the engine's 4xx          |
| GATEWAY  | no        | no                                  | the gateway's error       |
| BUSY     | yes       | no, but it is paused if it asks     | the engine's 429 or 503   |
| QUOTA    | elsewhere | no, but a pool's own key is paused  | the engine's 429          |
| DENIED   | elsewhere | once the call succeeds elsewhere    | the engine's 403, or 502  |
| UNPROVEN | yes       | once the call succeeds elsewhere    | the engine's 5xx, or 502  |
| REPLICA  | yes       | at once                             | 502 or 504                |
| ABSENT   | yes, free | it is down until a probe passes     | 503                       |
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from time import time

import msgspec

from gateway.calls.output import Reply
from gateway.http.client import Exhausted, Unreachable
from gateway.http.message import Broken
from gateway.policy.progress import Stall
from gateway.policy.reasons import EngineError, Reason, Refusal
from gateway.policy.ticket import Landing
from gateway.wire.errors import InBandError
from gateway.wire.headers import Headers

BUSY = (429, 503, 529)
MAX_PAUSE = 300.0  # seconds of a Retry-After that are honoured before the replica is asked again

_QUOTED_INPUT = re.compile(
    r"\s*\[type=.*", re.DOTALL
)  # pydantic's errors quote what they were given


class Blame(Enum):
    CLIENT = auto()
    GATEWAY = auto()
    """One of its own limits or resources."""
    BUSY = auto()
    QUOTA = auto()
    """A rate limit, which is of one key or model and says nothing of the engine's load."""
    DENIED = auto()
    """The pool's credentials or the request: services answer forbidden content with a 403."""
    UNPROVEN = auto()
    """The replica's or the request's: engines answer some bad input with a 500."""
    REPLICA = auto()
    ABSENT = auto()
    """The replica was never reached."""


_LANDINGS = {
    Blame.CLIENT: Landing.NEUTRAL,
    Blame.GATEWAY: Landing.NEUTRAL,
    Blame.BUSY: Landing.BUSY,
    Blame.QUOTA: Landing.NEUTRAL,
    Blame.DENIED: Landing.FAILED,
    Blame.UNPROVEN: Landing.FAILED,
    Blame.REPLICA: Landing.FAILED,
    Blame.ABSENT: Landing.UNREACHABLE,
}


@dataclass
class Failure(Exception):
    blame: Blame
    detail: str = ""
    reason: Reason = Reason.REPLICA_FAILED
    reply: Reply | None = None
    """The replica's own answer, to pass on if there is no better one."""
    cause: EngineError | None = None
    """The replica's own words, for a client that is past taking its answer."""
    pause: float = 0.0
    """How long the replica asked to be left alone."""
    disguised: bool = False
    """This is also how the engine reports a bad request that it had already accepted."""
    unauthorized: bool = False
    """The replica answered 401 to the pool's credentials."""
    lost: bool = False
    """The replica died or hung, so running the call again adds no load."""

    @property
    def landing(self) -> Landing:
        return _LANDINGS[self.blame]

    @property
    def final(self) -> bool:
        """Another replica would do no better."""
        return self.blame in (Blame.CLIENT, Blame.GATEWAY)

    @property
    def broke(self) -> bool:
        """It is how a crash would look."""
        return self.blame is Blame.UNPROVEN and self.reason is not Reason.REPLICA_TIMEOUT

    def repeats(self, earlier: list[Failure]) -> bool:
        """Whether it is disguised for the second time, which shows that the request is bad."""
        return self.disguised and any(other.disguised for other in earlier)

    def refusal(self) -> Refusal:
        said = self.cause and _QUOTED_INPUT.sub("", self.cause.message)
        return Refusal(self.reason, said or self.detail, cause=self.cause)


def answered(reply: Reply, *, callers_key: bool) -> Failure:
    """The replica's status was an error. With `callers_key`, it judged the client's credentials."""
    status, detail = reply.status, f"the replica answered {reply.status}"
    if status in BUSY:
        pause = _retry_after(reply.headers)
        verdict = Blame.QUOTA if status == 429 and pause else Blame.BUSY
        return Failure(verdict, detail, reply=reply, pause=pause)
    if status == 403 and not callers_key:
        return Failure(Blame.DENIED, detail, reply=reply)
    if status in (401, 402, 407) and not callers_key:  # its words may quote the pool's key
        detail += " to the pool's credentials"
        return Failure(Blame.DENIED, detail, unauthorized=status == 401)
    if status == 424 or (status >= 500 and status != 501):  # 424: TGI's; 501: no such endpoint
        return Failure(Blame.UNPROVEN, detail, reply=reply)
    return Failure(Blame.CLIENT, detail, reply=reply)


def reported(error: InBandError, document: bytes, *, callers_key: bool) -> Failure:
    """The replica put an error inside a 200, in a body or an event whose data is `document`."""
    if not error.explicit:  # an SDK would find no error in it
        document = msgspec.json.encode({"type": "error", "error": error.error._asdict()})
    reply = Reply(error.status or 500, [("Content-Type", "application/json")], document)
    failure = answered(reply, callers_key=callers_key)
    if failure.reply is None:
        return failure
    failure.cause = error.error
    if failure.blame is Blame.CLIENT:
        failure.reason = Reason.INVALID_REQUEST
    if error.error.type == "internal_error":  # vLLM's word on Messages for whatever went wrong
        failure.disguised = error.status is None
        if failure.blame is Blame.CLIENT:
            return rejected()  # its message is about the failure to report the error
    return failure


def rejected(cause: EngineError | None = None) -> Failure:
    """A disguised failure has turned out to be the request's."""
    cause = cause and EngineError(cause.message)
    detail = "the engine dropped it after accepting it, as for a bad schema or grammar"
    return Failure(Blame.CLIENT, detail, Reason.INVALID_REQUEST, cause=cause)


def disconnected(error: Broken) -> Failure:
    if isinstance(error, Exhausted):
        return Failure(Blame.GATEWAY, "none is left for a replica", Reason.CONNECTIONS_FULL)
    if isinstance(error, Unreachable):
        return Failure(Blame.ABSENT, "the replica cannot be reached")
    return Failure(Blame.UNPROVEN, "the connection to the replica broke")


def timed_out(stall: Stall | None) -> Failure:
    reason = Reason.REPLICA_TIMEOUT
    if stall is None:
        return Failure(Blame.GATEWAY, "timeouts.call has passed", reason)
    if stall is Stall.IDLE:
        return Failure(Blame.UNPROVEN, "timeouts.idle has passed", reason)
    return Failure(Blame.REPLICA, "the replica made no progress", reason, lost=True)


def cut_short() -> Failure:
    return Failure(Blame.UNPROVEN, "the replica's reply ended before its finish")


def too_large(limit: int) -> Failure:
    return Failure(Blame.GATEWAY, f"limits.reply={limit}", Reason.REPLY_TOO_LARGE)


def _retry_after(headers: Headers) -> float:
    fields, seconds = {name.lower(): value for name, value in headers}, 0.0
    with suppress(KeyError, ValueError, OverflowError):
        if "retry-after-ms" in fields:
            seconds = float(fields["retry-after-ms"]) / 1000
        elif fields["retry-after"][:1].isalpha():
            seconds = parsedate_to_datetime(fields["retry-after"]).timestamp() - time()
        else:
            seconds = float(fields["retry-after"])
    return min(seconds, MAX_PAUSE) if seconds > 0 else 0.0
