"""Every way in which an attempt can go unanswered has one name.

The same word is the error code, the `x-tidegate-reason` header, the metric label and the heading in
the docs. Only the HTTP edge knows which status it maps to.
"""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple


class Reason(StrEnum):
    # The request is at fault.
    UNAUTHORIZED = auto()
    UNKNOWN_PATH = auto()
    WRONG_METHOD = auto()
    UNKNOWN_MODEL = auto()
    UNKNOWN_RESPONSE = auto()
    INVALID_REQUEST = auto()
    BODY_TOO_LARGE = auto()
    UPLOAD_TIMEOUT = auto()
    KEY_REUSED = auto()
    POISON = auto()
    # The tenant's own limit is the cause.
    TENANT_CONCURRENCY = auto()
    TENANT_QUEUED = auto()
    REQUESTS_PER_MINUTE = auto()
    TOKENS_PER_MINUTE = auto()
    RETRY_BUDGET = auto()
    # The fleet is the cause.
    QUEUE_FULL = auto()
    DISPLACED = auto()
    DEADLINE = auto()
    MAX_WAIT = auto()
    NO_REPLICA = auto()
    UPLOADS_FULL = auto()
    MEMORY_FULL = auto()
    CONNECTIONS_FULL = auto()
    SHUTTING_DOWN = auto()
    # An accepted call went wrong.
    CLIENT_TIMEOUT = auto()
    SLOW_READER = auto()
    REPLICA_FAILED = auto()
    REPLICA_TIMEOUT = auto()
    REPLY_TOO_LARGE = auto()
    GATEWAY_LOST = auto()
    INTERNAL_ERROR = auto()


class EngineError(NamedTuple):
    message: str
    type: str | None = None
    code: str | int | None = None


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: Reason
    detail: str = ""
    """The limit that bound, with its value, or what was wrong with the request."""
    retry_after: float | None = None
    cause: EngineError | None = None
    """What the engine said, if it reported the error."""


class Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal

    @classmethod
    def because(cls, reason: Reason, detail: str = "") -> Refused:
        return cls(Refusal(reason, detail))
