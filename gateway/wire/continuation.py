"""Finishing on one replica a plain-text stream that another began.

The new request is the old one with the text so far appended and `max_tokens` reduced. Its events
are rewritten so that the client sees one stream: one id, one role, usage that adds up, and stop
strings honoured even where they span the seam.
"""

from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

from gateway.wire import sse
from gateway.wire.edits import CONTROLS, fields_of, with_fields
from gateway.wire.endpoints import Api
from gateway.wire.request import items
from gateway.wire.untrusted import Unreadable, decode, loads

MAX_SETTING = 2**16  # bytes of a field, the prompt aside, that is decoded
_PROMPTS = ("messages", "prompt")

# Fields that a continued request honours as the first one did, whatever their value.
_HARMLESS = frozenset(
    """model messages prompt stream stream_options max_tokens max_completion_tokens temperature
    top_p top_k min_p stop stop_token_ids ignore_eos logit_bias user metadata store service_tier
    prompt_cache_key safety_identifier cache_salt cache_prompt chat_template_kwargs
    skip_special_tokens parallel_tool_calls continue_final_message""".split()  # noqa: SIM905
)
# Any other field must be unset or neutral. That rules out tools, structured output, `n`, logprobs,
# a seed and penalties, and also whatever an engine adds tomorrow.
_NEUTRAL: dict[str, object] = {
    "n": 1,
    "best_of": 1,
    "repetition_penalty": 1,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_tokens": 0,
    "tool_choice": "none",
    "response_format": {"type": "text"},
}


@dataclass(frozen=True)
class Manner:
    """What differs between the engines that can continue a reply."""

    completion_tokens: int | None = 16
    """Its limit for a text completion that names none. 16 is the API's."""
    counts_by_timings: bool = False
    """It counts tokens mid-stream in llama.cpp's `timings`, not in `usage`."""
    templated: bool = False
    """The text goes through the model's chat template, which may trim it or close the message."""


def as_last_message(messages: list[Any], text: str) -> dict[str, object]:
    """The fields that make a chat's prompt end inside a reply that begins with `text`."""
    return {
        "messages": [*messages, {"role": "assistant", "content": text}],
        "continue_final_message": True,
        "add_generation_prompt": False,
    }


class _Message(msgspec.Struct):
    role: str = ""


_decode_chunk = msgspec.json.Decoder(dict[str, Any]).decode
_decode_message = msgspec.json.Decoder(_Message).decode


def _parse(body: bytes) -> dict[str, Any]:
    """A request's fields. Its prompt, and whatever else is large, stays as it was written."""
    return {
        name: raw if name in _PROMPTS or len(raw) > MAX_SETTING else loads(bytes(raw))
        for name, raw in fields_of(body).items()
    }


def template_settings(body: bytes) -> dict[str, Any]:
    """The fields that decide how a chat is rendered."""
    return {k: v for k, v in fields_of(body).items() if k in ("model", "chat_template_kwargs")}


def can_continue(api: Api, body: bytes) -> bool:
    try:
        return _can_continue(api, _parse(body))
    except Unreadable:
        return False


def _can_continue(api: Api, request: dict[str, Any]) -> bool:
    for name, value in request.items():
        unset = value is None or value is False or value == []
        harmless = name in _HARMLESS or name in CONTROLS  # which no replica is sent
        if not (harmless or unset or (name in _NEUTRAL and value == _NEUTRAL[name])):
            return False
    if isinstance(request.get("stop"), Raw):
        return False
    if api is Api.COMPLETIONS:
        return bytes(request.get("prompt", b"")).startswith(b'"')
    messages = items(request.get("messages", Raw()))
    # Engines disagree on whether a closing assistant message is continued or answered.
    return bool(messages and decode(bytes(messages[-1]), _decode_message).role != "assistant")


class Continuation:
    def __init__(
        self,
        api: Api,
        manner: Manner,
        body: bytes,
        first_chunk: bytes,
        text: str,
        tokens: int,
        trimmed: str = "",
    ) -> None:
        """The client has `text`, of so many `tokens`, and then `trimmed`: whitespace which the
        engine cannot be given, and will probably say again."""
        request = _parse(body)
        first = loads(first_chunk)
        stop = request.get("stop") or []
        self._api = api
        self._manner = manner
        self._trimmed = trimmed
        self._request = request
        self._body = body
        self._identity = {key: first[key] for key in ("id", "created", "model") if key in first}
        self._text = text
        self._tokens = tokens
        self._options = request.get("stream_options") or {}
        self._straddling = [
            word[cut:]
            for word in ([stop] if isinstance(stop, str) else stop)
            for cut in range(1, len(word))
            if (text + trimmed).endswith(word[:cut])
        ]
        """What would complete a stop string that the text so far has begun."""
        self._counts_each_event = bool(
            self._options.get("include_usage") and (self._straddling or self._spent())
        )
        """The stream may have to end at the seam, before the engine gives its usage."""
        self._held: list[bytes] = []
        self._held_text = ""
        self.stopped = False
        """The stream has ended at the seam, and the rest of the execution is not wanted."""

    def request(self) -> bytes:
        request, changes = self._request, dict[str, object]()
        if self._api is Api.COMPLETIONS:
            changes["prompt"] = Raw(
                bytes(request["prompt"])[:-1] + msgspec.json.encode(self._text)[1:]
            )
        else:
            changes |= as_last_message(items(request["messages"]) or [], self._text)
        for name, left in self._tokens_left().items():
            changes[name] = max(left, 1)
        if self._counts_each_event:
            if self._manner.counts_by_timings:
                changes["timings_per_token"] = True
            else:
                changes["stream_options"] = self._options | {"continuous_usage_stats": True}
        return with_fields(self._body, **changes)

    def rewrite(self, events: list[bytes]) -> list[bytes]:
        return [out for event in events if not self.stopped for out in self._rewrite(event)]

    def _tokens_left(self) -> dict[str, int]:
        names = ("max_tokens", "max_completion_tokens")
        limits = {n: self._request[n] for n in names if isinstance(self._request.get(n), int)}
        if self._api is Api.COMPLETIONS and not self._request.keys() & names:
            limits["max_tokens"] = self._manner.completion_tokens or 0
        return {name: limit - self._tokens for name, limit in limits.items() if limit > 0}

    def _spent(self) -> bool:
        return any(left <= 0 for left in self._tokens_left().values())

    def _rewrite(self, event: bytes) -> list[bytes]:
        if (data := sse.data_of(event)) == b"[DONE]":
            return [*self._held, event]
        try:
            chunk = decode(data, _decode_chunk) | self._identity
        except Unreadable:
            return [event]
        if chunk.get("error") or chunk.get("object") == "error":
            return [event]
        if usage := chunk.get("usage") or _usage_in(chunk.get("timings")):
            usage["prompt_tokens"] -= self._tokens
            usage["completion_tokens"] += self._tokens
            if (details := usage.get("prompt_tokens_details")) and details.get("cached_tokens"):
                details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])
        if not chunk.get("choices"):
            return [sse.encode(chunk)]
        choice = chunk["choices"][0]
        delta = choice.get("delta") or {}
        delta.pop("role", None)
        if self._counts_each_event and not self._options.get("continuous_usage_stats"):
            chunk.pop("usage", None)
        if self._trimmed and delta.get("content"):
            delta["content"] = self._unsaid(delta["content"])
        text = choice.get("text") or delta.get("content") or ""
        if not (text or choice.get("finish_reason") or any(delta.values())):
            return []
        if self._spent():
            return self._stop(chunk, usage, "length", self._tokens)
        self._held.append(sse.encode(chunk))
        self._held_text += text
        if any(self._held_text.startswith(rest) for rest in self._straddling):
            return self._stop(chunk, usage, "stop", usage and usage["completion_tokens"])
        self._straddling = [rest for rest in self._straddling if rest.startswith(self._held_text)]
        if self._straddling and not choice.get("finish_reason"):
            return []
        events, self._held, self._held_text = self._held, [], ""
        return events

    def _unsaid(self, text: str) -> str:
        """`text` without the trimmed whitespace that it repeats."""
        while text and self._trimmed.startswith(text[0]):
            text, self._trimmed = text[1:], self._trimmed[1:]
        if text:
            self._trimmed = ""
        return text

    def _stop(self, chunk: dict[str, Any], usage: Any, reason: str, output: Any) -> list[bytes]:
        self.stopped = True
        chunk.pop("usage", None)
        nothing: dict[str, object] = {"delta": {}} if self._api is Api.CHAT else {"text": ""}
        ending = [chunk | {"choices": [{"index": 0, **nothing, "finish_reason": reason}]}]
        if usage and self._options.get("include_usage"):
            usage |= {"completion_tokens": output, "total_tokens": usage["prompt_tokens"] + output}
            ending.append(chunk | {"choices": [], "usage": usage})
        return [*map(sse.encode, ending), b"data: [DONE]\n\n"]


def _usage_in(timings: Any) -> dict[str, Any] | None:
    match timings:
        case {"cache_n": int(cached), "prompt_n": int(fresh), "predicted_n": int(output)}:
            return {"prompt_tokens": cached + fresh, "completion_tokens": output}
    return None
