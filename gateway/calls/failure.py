"""How an execution can go wrong."""

from dataclasses import dataclass

from gateway.calls.output import Reply
from gateway.policy.reasons import Reason
from gateway.policy.ticket import Landing
from gateway.upstream.dialects import Dialect


@dataclass
class Failure(Exception):
    landing: Landing
    detail: str = ""
    reason: Reason = Reason.REPLICA_FAILED
    reply: Reply | None = None
    """The replica's own answer, to pass on if there is no better one."""
    crashed: bool = False
    """The replica was then found to be gone."""

    @property
    def broke(self) -> bool:
        """It is how a crash would look."""
        return self.landing is Landing.FAILED and self.reason is not Reason.REPLICA_TIMEOUT

    @property
    def final(self) -> bool:
        """The replica is not to blame, so another would do no better."""
        return self.landing is Landing.NEUTRAL

    @property
    def asks_to_wait(self) -> bool:
        return bool(self.reply and any(n.lower() == "retry-after" for n, _ in self.reply.headers))


def answered(reply: Reply, dialect: Dialect) -> Failure:
    """The replica's reply was an error."""
    landing = Landing.NEUTRAL
    if reply.status in dialect.busy:
        landing = Landing.BUSY
    elif reply.status >= 500 and reply.status != 501:  # 501: it lacks this endpoint
        landing = Landing.FAILED
    return Failure(landing, f"the replica answered {reply.status}", reply=reply)


def too_large(limit: int) -> Failure:
    return Failure(Landing.NEUTRAL, f"limits.reply={limit}", Reason.REPLY_TOO_LARGE)
