"""OpenAI's Responses: whole if its final status is `completed`, or `incomplete` at a limit."""

from typing import Any

import msgspec
from msgspec import Raw

from gateway.wire.errors import InBandError, aborted
from gateway.wire.replies.transcript import ABSENT, Body, Envelope, Transcript
from gateway.wire.untrusted import decode, loads

_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")


class _Response(Body, gc=False):
    status: Any = None
    output: Raw = ABSENT


class _Event(Envelope, gc=False):
    type: str = ""
    response: _Response | None = None
    delta: Any = None


_decode_response = msgspec.json.Decoder(_Response).decode
_decode_event = msgspec.json.Decoder(_Event).decode


class ResponsesTranscript(Transcript):
    def _read_body(self, body: bytes) -> None:
        response = decode(body, _decode_response)
        response.check(body)
        self._finish(response, response.status)

    def _read_event(self, event: bytes, data: bytes) -> bytes:
        read = decode(data, _decode_event)
        read.check(data)
        if read.type.endswith(".delta"):
            self.meter.count(read.delta)
        elif read.type.endswith(".done"):  # a whole item may come at once
            self.meter.pieces = self.meter.pieces or 1
        elif read.type in _ENDINGS:
            response, ending = read.response or _Response(), read.type.removeprefix("response.")
            self._finish(response, response.status if ending == "completed" else ending)
            self.whole = self.closed = True
        elif read.type == "error":
            raise InBandError(loads(data) | {"type": None})
        elif read.response:
            self.id = self.id or read.response.id
        return event

    def _finish(self, response: _Response, status: object) -> None:
        self.id = self.id or response.id
        if usage := response.usage:  # cached and reasoning tokens are part of these
            prompt = usage.input_tokens or usage.prompt_tokens
            self.meter.report(prompt, usage.output_tokens or usage.completion_tokens)
        elif not self.meter.size:
            self._count(response.output)
        if response.error:
            raise InBandError(response.error)
        if status not in (None, "completed", "incomplete"):
            raise aborted(f"its status is {str(status)[:32]}")
