"""Replies as vLLM writes them: whole bodies, server-sent events and errors."""

import time
import uuid
from http import HTTPStatus
from typing import Any

from msgspec.json import encode

from replica.execution import Delta, Execution
from replica.request import ChatRequest, Request, StreamOptions

_DONE = b"data: [DONE]\n\n"


def error_body(message: str, status: int, param: str | None = None) -> bytes:
    kind = HTTPStatus(status).phrase.title().replace(" ", "").removesuffix("Error") + "Error"
    return encode({"error": {"message": message, "type": kind, "param": param, "code": status}})


class Reply:
    """Renders one execution's output for the endpoint that it came in by."""

    def __init__(self, request: Request, execution: Execution, model: str) -> None:
        self._execution = execution
        self._samples = request.samples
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
        self._introduced = not self._chat  # whether the chunks with the role have been sent
        self._output_tokens = 0  # of the choices that have finished
        # Nearly every event is one of these with its text filled in, which is cheaper than encoding
        # the whole chunk. The text comes after the model's name, which may hold the same marker.
        self._templates = [
            self._chunk(Delta(index, "\0", 0)).rpartition(encode("\0"))[::2]
            for index in range(len(execution.sequences) if request.stream else 0)
        ]

    def whole(self, deltas: list[Delta]) -> bytes:
        by_choice: list[list[Delta]] = [[] for _ in self._execution.sequences]
        for delta in deltas:
            by_choice[delta.index].append(delta)
        choices = []
        for own in by_choice:
            text = "".join([delta.text for delta in own])
            message = {"role": "assistant", "content": text}
            choices.append(_choice({"message": message} if self._chat else {"text": text}, own[-1]))
            self._output_tokens += own[-1].output_tokens
        return encode({**self._head, "choices": choices, "usage": self._total_usage()})

    def events(self, deltas: list[Delta]) -> bytes:
        """An event for each delta. A chat's roles come with its first token, and not before."""
        events = []
        if deltas and not self._introduced:
            self._introduced = True
            events += [
                self._chunk(Delta(index, "", 0), role="assistant") for index in range(self._samples)
            ]
        for delta in deltas:
            if delta.finish:
                self._output_tokens += delta.output_tokens
            if delta.finish or self._running_usage:
                events.append(self._chunk(delta))
            else:
                before, after = self._templates[delta.index]
                events += before, encode(delta.text), after
        return b"".join(events)

    def ending(self) -> bytes:
        if self._execution.error:
            return _event(error_body(self._execution.error, 500)) + _DONE
        if not self._final_usage:
            return _DONE
        return _event(encode({**self._head, "choices": [], "usage": self._total_usage()})) + _DONE

    def _chunk(self, delta: Delta, **role: str) -> bytes:
        content = {"delta": role | {"content": delta.text}} if self._chat else {"text": delta.text}
        chunk = {**self._head, "choices": [_choice(content, delta)]}
        if self._running_usage:
            sequence = self._execution.sequences[delta.index]
            chunk["usage"] = _usage(sequence.prompt_tokens, delta.output_tokens)
        return _event(encode(chunk))

    def _total_usage(self) -> dict[str, Any]:
        """Each prompt counts once, however many choices it has."""
        firsts = self._execution.sequences[:: self._samples]
        usage = _usage(sum(sequence.prompt_tokens for sequence in firsts), self._output_tokens)
        cached = sum(sequence.cached_tokens or 0 for sequence in firsts)
        return usage | {"prompt_tokens_details": {"cached_tokens": cached}}


def _usage(prompt: int, output: int) -> dict[str, Any]:
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def _choice(content: dict[str, Any], delta: Delta) -> dict[str, Any]:
    choice = {"index": delta.index, **content, "logprobs": None, "finish_reason": delta.finish}
    return choice | {"stop_reason": delta.stop_string} if delta.finish else choice


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
