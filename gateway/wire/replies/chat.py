"""Chat and text completions: whole once every choice has a finish reason that is not an abort."""

from typing import Any

import msgspec
from msgspec import UNSET, Raw, UnsetType

from gateway.wire import sse
from gateway.wire.edits import fields_of, with_fields
from gateway.wire.errors import aborted
from gateway.wire.replies.transcript import ABSENT, MAX_TEXT, Body, Envelope, Transcript
from gateway.wire.untrusted import decode
from gateway.wire.usage import Reported

_ABORTS = ("abort", "error", "cancelled", "insufficient_system_resource")
_NO_REASON = "a choice has no finish reason"


class _Delta(msgspec.Struct, gc=False):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None
    function_call: Any = None
    refusal: Any = None
    audio: Any = None


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(Envelope, gc=False):
    choices: list[_Choice] | None = None
    usage: Reported | UnsetType | None = UNSET


class _Extras(msgspec.Struct, gc=False, omit_defaults=True):
    """What engines put on a stream's last chunk, whichever that is."""

    system_fingerprint: Any = None
    metrics: Any = None
    timings: Any = None


class _WholeChoice(msgspec.Struct, gc=False):
    message: Raw = ABSENT
    text: Raw = ABSENT
    finish_reason: Any = None


class _Completion(Body, gc=False):
    choices: list[_WholeChoice] | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_decode_extras = msgspec.json.Decoder(_Extras).decode
_decode_completion = msgspec.json.Decoder(_Completion).decode


class ChatTranscript(Transcript):
    def __init__(self, choices: int, *, keep_text: bool, hide_usage: bool, strict: bool) -> None:
        """With `hide_usage`, only the gateway asked for usage, and the client is not to see it.

        With `strict`, the engine is known to give a finish reason for every choice that it ends.
        """
        super().__init__()
        self.text = bytearray() if keep_text else None
        self._choices = choices
        self._hide_usage = hide_usage
        self._strict = strict
        self._seen: set[int] = set()
        self._finished: set[int] = set()
        self._last = b""  # the finishing event, while the usage that follows it is awaited

    @property
    def begun(self) -> bool:
        return self.meter.pieces > 0 or self.whole or bool(self._finished)

    def flush(self) -> bytes:
        last, self._last = self._last, b""
        return last

    def _done(self) -> None:
        """Some servers give no finish reasons. One that does must give one for every choice."""
        if (self._finished != self._seen) if self._finished else self._strict:
            raise aborted(_NO_REASON)
        self.whole = True

    def _read_body(self, body: bytes) -> None:
        completion = decode(body, _decode_completion)
        completion.check(body)
        for choice in completion.choices or ():
            if choice.finish_reason in _ABORTS:
                raise aborted(choice.finish_reason)
            if self._strict and not choice.finish_reason:
                raise aborted(_NO_REASON)
            if not (completion.usage and completion.usage.completion_tokens is not None):
                self._count(choice.message or choice.text)
        if completion.usage:
            self._note(completion.usage)

    def _read_event(self, event: bytes, data: bytes) -> bytes:
        chunk = decode(data, _decode_chunk)
        if chunk.error or chunk.object == "error":
            chunk.check(data)
        choices, usage = chunk.choices or (), chunk.usage
        for choice in choices:
            if choice.finish_reason and choice.finish_reason in _ABORTS:
                raise aborted(choice.finish_reason)  # before any of this event counts
        was_whole, pieces, seen = self.whole, self.meter.pieces, len(self._seen)
        for choice in choices:
            self._read_choice(choice, data)
        if usage:
            self._note(usage)
        if not self._hide_usage:
            return event
        if usage is None:
            event = event.replace(b',"usage":null', b"").replace(b', "usage": null', b"")
        elif usage:
            adds_nothing = (pieces, seen) == (self.meter.pieces, len(self._seen))
            if not choices or (was_whole and adds_nothing):
                return _with_extras(self.flush(), data)
        if self.whole or self._last:
            event, self._last = self._last, event
        return event

    def _read_choice(self, choice: _Choice, data: bytes) -> None:
        text: object = choice.text
        if delta := choice.delta:
            text = delta.content
            thought, call = delta.reasoning or delta.reasoning_content, delta.function_call
            if thought or call or delta.tool_calls or delta.refusal or delta.audio:
                text = [text, thought, call, delta.tool_calls, delta.refusal, delta.audio]
        if text and isinstance(text, str):
            meter, encoded = self.meter, text.encode()
            meter.pieces += 1
            meter.size += len(encoded)
            if self.text is not None:
                self.text += encoded
                if meter.size > MAX_TEXT:
                    self.text = None
        elif text:
            self.meter.count(text)
            self.text = None
        if choice.finish_reason:
            self._finished.add(choice.index)
        elif choice.index in self._seen:
            return
        self._seen.add(choice.index)
        self.first_chunk = self.first_chunk or data
        self.whole = len(self._finished) >= max(self._choices, len(self._seen))

    def _note(self, usage: Reported) -> None:
        """The prompt includes cached tokens. Some services count reasoning only in the total."""
        prompt, output = usage.prompt_tokens or usage.input_tokens, usage.completion_tokens
        if prompt and usage.total_tokens:
            output = max(output or 0, usage.total_tokens - prompt)
        self.meter.report(prompt, output or usage.output_tokens)


def _with_extras(finish: bytes, usage_chunk: bytes) -> bytes:
    """The finishing event, as it would have been had nobody asked for usage."""
    extras = msgspec.to_builtins(decode(usage_chunk, _decode_extras))
    if not (extras and finish):
        return finish
    data = sse.data_of(finish)
    present = fields_of(data)
    missing = {name: value for name, value in extras.items() if name not in present}
    return finish.replace(data, with_fields(data, **missing)) if missing else finish
