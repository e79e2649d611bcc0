"""One HTTP request for a call, once it has been read and its tenant is known."""

from dataclasses import dataclass

from gateway.policy.account import Account, Priority
from gateway.policy.budget import Hold
from gateway.wire.endpoints import Api
from gateway.wire.headers import Headers
from gateway.wire.request import Summary


@dataclass(slots=True)
class Caller:
    """What it takes to join a call. This is all that travels to another gateway."""

    fingerprint: str
    """A hash of the credential, the path, the query, the body and the headers that shape output."""
    key: str | None
    """A hash of the credential, the path and the `Idempotency-Key`."""
    retries: int | None
    """The SDK's count, if it sent one."""
    timeout: float | None
    """How long its client waits for a byte, if it said."""
    silence: float | None
    """After how long without a byte its client has surely gone."""


@dataclass(slots=True)
class Attempt:
    account: Account
    principal: str
    """Who owns the responses that it stores."""
    priority: Priority
    caller: Caller
    api: Api
    method: str
    target: str
    """The path and the query."""
    headers: Headers
    credentials: Headers
    """To pass on, for an anonymous tenant."""
    body: bytes
    summary: Summary
    pool: str
    hold: Hold
    """The memory that it takes."""
    pinned: str | None = None
