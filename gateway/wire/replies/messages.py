"""Anthropic's Messages: whole once it has a stop reason. An aborted one's is null or absent."""

from typing import Any

import msgspec
from msgspec import Raw

from gateway.wire.errors import InBandError, aborted
from gateway.wire.replies.transcript import ABSENT, Body, Transcript
from gateway.wire.untrusted import decode
from gateway.wire.usage import Reported

_NO_STOP = (None, "abort")
_NO_STOP_REASON = "it has no stop reason"


class _Message(Body, gc=False):
    type: Any = None
    content: Raw = ABSENT
    stop_reason: Any = None


class _Event(Body, gc=False):
    type: str = ""
    message: _Message | str | None = None
    delta: dict[str, Any] | None = None


_decode_message = msgspec.json.Decoder(_Message).decode
_decode_event = msgspec.json.Decoder(_Event).decode


class MessagesTranscript(Transcript):
    _cache_read: float = 0
    _cache_written: float = 0
    _uncached: float = 0

    def _read_body(self, body: bytes) -> None:
        message = decode(body, _decode_message)
        message.check(body)
        if (message.type == "message" or message.content) and message.stop_reason in _NO_STOP:
            raise aborted(_NO_STOP_REASON)
        if not (message.usage and message.usage.output_tokens is not None):
            self._count(message.content)
        self._note(message.usage)

    def _read_event(self, event: bytes, data: bytes) -> bytes:
        read = decode(data, _decode_event)
        read.check(data)
        match read.type:
            case "content_block_delta":
                self.meter.count(read.delta)
            case "message_start" if isinstance(read.message, _Message):
                self._note(read.message.usage)
            case "message_delta":
                self._note(read.usage)
                self.whole |= (read.delta or {}).get("stop_reason") not in _NO_STOP
            case "message_stop":
                if not self.whole:
                    raise aborted(_NO_STOP_REASON)
                self.closed = True
            case "error":
                raise InBandError(read.message)
        return event

    def _note(self, usage: Reported | None) -> None:
        """The prompt is the sum of three parts. Figures are running totals, and may be left out."""
        if usage is None:
            return
        read, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
        if usage.input_tokens is not None and (usage.input_tokens or read or written):
            self._uncached = usage.input_tokens
        self._cache_read = read or self._cache_read
        self._cache_written = written or self._cache_written
        prompt = self._uncached + self._cache_read + self._cache_written
        self.meter.report(prompt, usage.output_tokens)
