"""The three APIs that a drill can call: how each is asked, and what its replies amount to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from lab.scenario.call import Call
from lab.scenario.schema import Api

type Body = dict[str, Any]
type Message = dict[str, str]

_TOOL = {"name": "read_gauge", "description": "Read the water level at a tide gauge."}
_ARGUMENTS = {"type": "object", "properties": {"gauge": {"type": "string"}}, "required": ["gauge"]}


class _Details(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None

    @property
    def cached_tokens(self) -> int | None:
        return (self.prompt_tokens_details or _Details()).cached_tokens


class Reply(NamedTuple):
    choices: list[list[str]]  # each as the pieces of text in which it came
    finished: bool
    error: bool
    usage: Usage | None


class Dialect(NamedTuple):
    path: str
    request: Callable[[Call, list[Message], int], Body]  # given the ceiling on its output
    read: Callable[[bytes], Reply]  # given a JSON array of a stream's events, or of the one body


class _Text(Struct):
    content: str | None = None


class _Choice(Struct):
    index: int = 0
    message: _Text | None = None
    delta: _Text | None = None
    finish_reason: str | None = None


class _ChatPart(Struct):
    choices: list[_Choice] = []
    usage: Usage | None = None
    error: object = None


def _chat_request(call: Call, messages: list[Message], ceiling: int) -> Body:
    body: Body = {"messages": messages, "max_tokens": ceiling}
    if call.n > 1:
        body["n"] = call.n
    if call.tools:
        body["tools"] = [{"type": "function", "function": _TOOL | {"parameters": _ARGUMENTS}}]
    if call.stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body


def _read_chat(array: bytes) -> Reply:
    parts = msgspec.json.decode(array, type=list[_ChatPart])
    pieces: dict[int, list[str]] = {}
    finished = set()
    for part in parts:
        for choice in part.choices:
            text = (choice.delta or choice.message or _Text()).content
            pieces.setdefault(choice.index, []).extend([text] if text else ())
            if choice.finish_reason not in (None, "abort", "error"):
                finished.add(choice.index)
    usage = next((part.usage for part in reversed(parts) if part.usage), None)
    error = any(part.error for part in parts)
    return Reply(list(pieces.values()), bool(pieces) and finished == pieces.keys(), error, usage)


class _Count(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None  # Messages counts these two apart from the input
    cache_creation_input_tokens: int | None = None

    @property
    def prompt(self) -> int:
        cached = self.cache_read_input_tokens, self.cache_creation_input_tokens
        return sum(filter(None, (self.input_tokens, *cached)))


class _Event(Struct):
    """Of Messages or Responses. Both wrap the object that an unstreamed call gets."""

    type: str = ""
    delta: str | _Event | None = None
    message: str | _Event | None = None
    response: _Event | None = None
    text: object = None
    stop_reason: str | None = None
    status: str | None = None
    usage: _Count | None = None
    error: object = None


def _read_events(array: bytes, ends: Callable[[_Event], bool]) -> Reply:
    events = msgspec.json.decode(array, type=list[_Event])
    nested = [
        part for event in events for part in (event, event.delta, event.message, event.response)
    ]
    parts = [part for part in nested if isinstance(part, _Event)]
    deltas = [e.delta.text if isinstance(e.delta, _Event) else e.delta for e in events]
    counts = [part.usage for part in parts if part.usage]
    usage = Usage(max(c.prompt for c in counts), counts[-1].output_tokens or 0) if counts else None
    error = any(part.error or part.type == "error" for part in parts)
    return Reply([[d for d in deltas if isinstance(d, str)]], any(map(ends, parts)), error, usage)


def _messages_request(call: Call, messages: list[Message], ceiling: int) -> Body:
    body: Body = {"messages": messages, "max_tokens": ceiling, "stream": call.stream}
    if messages[0]["role"] == "system":
        body |= {"system": messages[0]["content"], "messages": messages[1:]}
    if call.tools:
        body["tools"] = [_TOOL | {"input_schema": _ARGUMENTS}]
    return body


def _read_messages(array: bytes) -> Reply:
    return _read_events(array, lambda part: part.stop_reason is not None)


def _responses_request(call: Call, messages: list[Message], ceiling: int) -> Body:
    body = {"input": messages, "max_output_tokens": ceiling, "stream": call.stream, "store": False}
    if call.tools:
        body["tools"] = [{"type": "function", **_TOOL, "parameters": _ARGUMENTS}]
    return body


def _read_responses(array: bytes) -> Reply:
    return _read_events(array, lambda part: part.status in ("completed", "incomplete"))


APIS: frozendict[Api, Dialect] = frozendict(
    {
        "chat": Dialect("/v1/chat/completions", _chat_request, _read_chat),
        "messages": Dialect("/v1/messages", _messages_request, _read_messages),
        "responses": Dialect("/v1/responses", _responses_request, _read_responses),
    }
)
