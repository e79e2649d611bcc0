"""Embeddings, scores and audio. A body is whole if it is JSON, and a stream if it says so."""

from typing import Any

import msgspec
from msgspec import Raw

from gateway.wire.errors import InBandError, aborted
from gateway.wire.replies.transcript import ABSENT, Body, Transcript
from gateway.wire.untrusted import decode, loads


class _Choice(msgspec.Struct, gc=False):
    delta: Any = None
    finish_reason: Any = None


class _Reply(Body, gc=False):
    type: Any = None
    text: Raw = ABSENT
    delta: Any = None
    choices: list[_Choice] | None = None
    """vLLM streams a transcription as it does a chat."""


_decode = msgspec.json.Decoder(_Reply).decode


class OtherTranscript(Transcript):
    def _done(self) -> None:
        self.whole = True

    def _read_body(self, body: bytes) -> None:
        reply = decode(body, _decode)
        reply.check(body)
        self._count(reply.text)
        self._note(reply)

    def _read_event(self, event: bytes, data: bytes) -> bytes:
        reply = decode(data, _decode)
        reply.check(data)
        if reply.type == "error":
            raise InBandError(loads(data) | {"type": None})
        choices = reply.choices or ()
        if any(choice.finish_reason in ("abort", "error") for choice in choices):
            raise aborted("abort")
        self.meter.count([reply.delta, *(choice.delta for choice in choices)])
        self._note(reply)
        self.whole |= reply.type in ("transcript.text.done", "speech.audio.done")
        return event

    def _note(self, reply: _Reply) -> None:
        if usage := reply.usage:
            output = usage.completion_tokens or usage.output_tokens
            rest = (usage.total_tokens or 0) - (output or 0)  # a reranker gives only a total
            self.meter.report(usage.prompt_tokens or usage.input_tokens or rest, output)
