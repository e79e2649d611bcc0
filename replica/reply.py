"""Replies as vLLM writes them: whole bodies, server-sent events and errors."""

import time
import uuid
from http import HTTPStatus
from typing import Any

from msgspec.json import encode

from replica.execution import Delta, Execution
from replica.request import ChatRequest, Request, StreamOptions

_DONE = b"data: [DONE]\n\n"


def error_body(message: str, status: int) -> bytes:
    kind = HTTPStatus(status).phrase.title().replace(" ", "").removesuffix("Error") + "Error"
    return encode({"error": {"message": message, "type": kind, "param": None, "code": status}})


class Reply:
    """Renders one execution's output for the endpoint that it came in by."""

    def __init__(self, request: Request, execution: Execution, model: str) -> None:
        self._execution = execution
        self._chat = isinstance(request, ChatRequest)
        options = request.stream_options or StreamOptions()
        self._final_usage = options.include_usage
        self._running_usage = options.include_usage and options.continuous_usage_stats
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, deltas: list[Delta]) -> bytes:
        text, last = "".join(delta.text for delta in deltas), deltas[-1]
        message = {"role": "assistant", "content": text}
        choice = _choice({"message": message} if self._chat else {"text": text}, last)
        return encode({**self._head, "choices": [choice], "usage": self._usage(last)})

    def preamble(self) -> bytes:
        if not self._chat:
            return b""
        return self._chunk({"delta": {"role": "assistant", "content": ""}}, Delta("", 0, None))

    def events(self, delta: Delta) -> bytes:
        if delta.finish == "error":
            return _event(error_body(self._execution.error, 500)) + _DONE
        content = {"delta": {"content": delta.text}} if self._chat else {"text": delta.text}
        events = self._chunk(content, delta)
        if delta.finish and self._final_usage:
            events += _event(encode({**self._head, "choices": [], "usage": self._usage(delta)}))
        return events + _DONE if delta.finish else events

    def _chunk(self, content: dict[str, Any], delta: Delta) -> bytes:
        chunk = {**self._head, "choices": [_choice(content, delta)]}
        if self._running_usage:
            chunk["usage"] = self._usage(delta)
        return _event(encode(chunk))

    def _usage(self, delta: Delta) -> dict[str, Any]:
        sequence = self._execution.sequence
        return {
            "prompt_tokens": sequence.prompt_tokens,
            "completion_tokens": delta.output_tokens,
            "total_tokens": sequence.prompt_tokens + delta.output_tokens,
            "prompt_tokens_details": {"cached_tokens": sequence.cached_tokens or 0},
        }


def _choice(content: dict[str, Any], delta: Delta) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": delta.finish}


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
