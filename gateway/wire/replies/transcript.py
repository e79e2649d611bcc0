"""What following a reply has in common for all APIs.

Replies are decoded into small typed structs that skip all they do not name, which costs less than
searching their bytes for the same facts.
"""

from abc import ABC, abstractmethod
from typing import Any

import msgspec
from msgspec import Raw

from gateway.wire import sse
from gateway.wire.errors import InBandError
from gateway.wire.untrusted import Misshapen, Unreadable, decode, loads
from gateway.wire.usage import Meter, Reported

MAX_TEXT = 2**20  # bytes of output that are kept or decoded: far beyond any context's end
ABSENT = Raw()


class Envelope(msgspec.Struct, gc=False):
    """Where a body or an event may hold an error."""

    error: Any = None
    error_type: Any = None
    object: Any = None

    def check(self, data: bytes) -> None:
        if self.error:
            raise InBandError(self.error, self.error_type, explicit=True)
        if self.object == "error":  # SGLang's flat form
            raise InBandError(loads(data), explicit=True)


class Body(Envelope, gc=False):
    id: Any = None
    usage: Reported | None = None


class Transcript(ABC):
    """Follows one call's reply, across all its executions. A failure raises `InBandError`."""

    def __init__(self) -> None:
        self.meter = Meter()
        self.whole = False
        """The engine has said that the output is finished."""
        self.closed = False
        """It has also sent the stream's last event."""
        self.id: Any = None
        self.first_chunk = b""
        self.text: bytearray | None = None
        """The output so far, for as long as it is plain text that could be continued."""

    @property
    def begun(self) -> bool:
        """Whether there has been generated content or a finish, as opposed to a preamble."""
        return self.meter.pieces > 0 or self.whole

    def read_body(self, body: bytes) -> bool:
        """Take in an unstreamed JSON reply. False if it was cut short."""
        try:
            self._read_body(body)
        except Misshapen:
            return is_json(body)
        except Unreadable:
            return False
        return True

    def read_event(self, event: bytes) -> bytes:
        """Take in an event, and return what the client is to get for it."""
        if not (data := sse.data_of(event)):
            return event
        if data == b"[DONE]":
            self._done()
            self.closed = True
            return self.flush() + event
        try:
            return self._read_event(event, data)
        except Unreadable:
            self.meter.pieces, self.text = self.meter.pieces + 1, None
            return self.flush() + event

    def flush(self) -> bytes:
        """Any event that has been held back."""
        return b""

    def _count(self, output: Raw) -> None:
        """Measure an unstreamed reply whose engine did not."""
        if len(output) > MAX_TEXT:
            self.meter.size += len(output)
        elif output:
            self.meter.count(loads(bytes(output)))

    def _done(self) -> None:  # noqa: B027
        """`[DONE]` has come, which finishes nothing in an API that has its own ending."""

    @abstractmethod
    def _read_body(self, body: bytes) -> None: ...

    @abstractmethod
    def _read_event(self, event: bytes, data: bytes) -> bytes: ...


_skip = msgspec.json.Decoder(Raw).decode


def is_json(body: bytes) -> bool:
    try:
        decode(body, _skip)
    except Unreadable:
        return False
    return True
