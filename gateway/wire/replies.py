"""What a reply says about itself: whether output has begun, whether it is whole, and its usage.

Events are decoded into small typed structs that skip all they do not name, which costs less than
searching their bytes for the same facts.
"""

from typing import Any

import msgspec

from gateway.wire import sse
from gateway.wire.endpoints import Api
from gateway.wire.untrusted import Unreadable, decode

MAX_TEXT = 2**20  # bytes of output that are kept to continue from: far beyond any context's end


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None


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


class _Body(msgspec.Struct, gc=False):
    id: Any = None
    usage: Usage | None = None
    error: Any = None


class _Chunk(_Body, gc=False):
    choices: list[_Choice] | None = None


class _Finish(msgspec.Struct, gc=False):
    finish_reason: Any = None


class _Unstreamed(_Body, gc=False):
    choices: list[_Finish] | None = None


class _Event(_Body, gc=False):
    """Of the Responses and Messages APIs, whose events have types."""

    type: str = ""
    response: _Body | None = None
    message: _Body | str | None = None


_decode_body = msgspec.json.Decoder(_Unstreamed).decode
_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_decode_event = msgspec.json.Decoder(_Event).decode
_ABORTS = ("abort", "error")  # finish reasons, as when vLLM is stopped
_ENDINGS = ("message_delta", "message_stop", "response.completed", "response.incomplete")


class InBandError(Exception):
    """The engine reported a failure inside a 200. `status` is what it would otherwise have sent."""

    def __init__(self, error: object) -> None:
        details = error if isinstance(error, dict) else {}
        code = details.get("code")
        self.status = code if isinstance(code, int) and 400 <= code < 600 else 500
        if details.get("type") == "invalid_request_error":
            self.status = 400
        elif "overloaded" in str(details.get("type") or error).lower():
            self.status = 503


class Transcript:
    """Follows one call's reply, across all its executions."""

    def __init__(self, api: Api, choices: int, *, keep_text: bool) -> None:
        self.whole = False
        self.pieces = 0
        """Events that carried output. Engines send about one for each token."""
        self.prompt_tokens: int | None = None
        self.output_tokens: int | None = None
        self.id: Any = None
        self.first_chunk = b""
        self.text = bytearray() if keep_text else None
        """The output so far, for as long as it is plain text that could be continued."""
        self._api = api
        self._choices = choices
        self._seen: set[int] = set()
        self._finished: set[int] = set()

    @property
    def begun(self) -> bool:
        """Whether there has been generated content or a finish, as opposed to a preamble."""
        return self.pieces > 0 or self.whole or bool(self._finished)

    def read_body(self, body: bytes) -> bool:
        """Take in an unstreamed JSON reply. False if it was cut short."""
        try:
            decoded = decode(body, _decode_body)
        except Unreadable:
            return body.rstrip()[-1:] in (b"}", b"]")  # engines write NaN, which JSON lacks
        if decoded.error:
            raise InBandError(decoded.error)
        for choice in decoded.choices or ():
            if choice.finish_reason in _ABORTS:
                raise InBandError(choice.finish_reason)
        self._note(decoded)
        return True

    def read_event(self, event: bytes) -> None:
        if not (data := sse.data_of(event)):
            return
        if data == b"[DONE]":
            self.whole = True
        elif self._api is Api.CHAT or self._api is Api.COMPLETIONS:
            self._read_chunk(data)
        else:
            self._read_typed(data)

    def _read_chunk(self, data: bytes) -> None:
        try:
            chunk = decode(data, _decode_chunk)
        except Unreadable:
            self.pieces, self.text = self.pieces + 1, None
            return
        if chunk.error:
            raise InBandError(chunk.error)
        for choice in chunk.choices or ():
            if choice.finish_reason in _ABORTS:
                raise InBandError(choice.finish_reason)  # before any of this event counts
        for choice in chunk.choices or ():
            self._read_choice(choice)
            self.first_chunk = self.first_chunk or data
        if chunk.usage:
            self._note(chunk)

    def _read_choice(self, choice: _Choice) -> None:
        text: object = choice.text
        delta = choice.delta
        if delta:
            text = delta.content
            thought, call = delta.reasoning or delta.reasoning_content, delta.function_call
            if thought or call or delta.tool_calls or delta.refusal or delta.audio:
                text = text or True
                self.text = None
        if text:
            self.pieces += 1
            if self.text is not None and isinstance(text, str):
                self.text += text.encode()
                if len(self.text) > MAX_TEXT:
                    self.text = None
            else:
                self.text = None
        if choice.finish_reason:
            self._finished.add(choice.index)
        elif choice.index in self._seen:
            return
        self._seen.add(choice.index)
        self.whole = len(self._finished) >= max(self._choices, len(self._seen))

    def _read_typed(self, data: bytes) -> None:
        try:
            event = decode(data, _decode_event)
        except Unreadable:
            self.pieces += 1
            return
        inner = event.response or event.message
        if event.error or event.type in ("error", "response.failed"):
            raise InBandError(event.error or (inner.error if isinstance(inner, _Body) else inner))
        self._note(inner if isinstance(inner, _Body) else event)
        if event.type in _ENDINGS:
            self.whole = True
        elif event.type.endswith(("delta", ".done")) or self._api is Api.OPAQUE:
            self.pieces += not (self.pieces and event.type.endswith(".done"))

    def _note(self, body: _Body) -> None:
        self.id = self.id or body.id
        if usage := body.usage:
            uncached = usage.prompt_tokens or usage.input_tokens or 0
            prompt = uncached + (usage.cache_read_input_tokens or 0)
            self.prompt_tokens = prompt or self.prompt_tokens
            self.output_tokens = (
                usage.completion_tokens or usage.output_tokens or self.output_tokens
            )
