"""Reading a reply. A stream is parsed once, after its end, so that a chunk costs almost nothing."""

import re
from typing import Literal, NamedTuple

import msgspec

# `cut` and `wrong` are replies that an SDK would have handed over as if they were whole and right.
type Outcome = Literal["delivered", "refused", "timeout", "error", "cut", "wrong"]

FIRST_OUTPUT = re.compile(rb'"(?:content|reasoning|reasoning_content)": ?"[^"]')
_DATA = re.compile(rb"^data: ?(\{.*)$", re.MULTILINE)


class _Text(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    message: _Text | None = None
    delta: _Text | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details or _Details()).cached_tokens or 0


class _Part(msgspec.Struct):
    choices: list[_Choice] = []
    usage: Usage | None = None
    error: object = None


_decode = msgspec.json.Decoder(list[_Part]).decode


class Verdict(NamedTuple):
    outcome: Outcome
    usage: Usage | None = None


def judge(body: bytes, streamed: bool, expected: str | None) -> Verdict:
    """What the body of a 200 amounts to."""
    try:
        parts = _decode(b"[%s]" % (b",".join(_DATA.findall(body)) if streamed else body))
    except msgspec.DecodeError, UnicodeDecodeError:
        return Verdict("error")
    choices = [part.choices[0] for part in parts if part.choices]
    text = "".join((choice.delta or choice.message or _Text()).content or "" for choice in choices)
    if expected is not None and not expected.startswith(text):
        return Verdict("wrong")
    if any(part.error for part in parts):
        return Verdict("error" if streamed else "cut")  # SDKs raise only for the first
    if not any(choice.finish_reason for choice in choices) or len(text) < len(expected or ""):
        return Verdict("cut")
    return Verdict("delivered", next((part.usage for part in reversed(parts) if part.usage), None))
