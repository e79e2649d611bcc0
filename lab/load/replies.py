"""Judging a reply. A stream is parsed once, after its end, so that a chunk costs almost nothing."""

import re
from typing import Literal, NamedTuple

import msgspec

from lab.load.apis import APIS, Reply, Usage
from lab.scenario.schema import Api

# `cut` and `wrong` are replies that an SDK would have handed over as if they were whole and right.
# An `unfinished` call was still open when its closed loop was stopped.
type Outcome = Literal["delivered", "refused", "timeout", "error", "cut", "wrong", "unfinished"]

FIRST_OUTPUT = re.compile(
    rb'"(?:content|reasoning|reasoning_content|arguments|text|thinking|partial_json|delta)": ?"[^"]'
)
_DATA = re.compile(rb"^data: ?(\{.*)$", re.MULTILINE)


class Verdict(NamedTuple):
    outcome: Outcome
    usage: Usage | None = None


def judge(
    body: bytes, streamed: bool, expected: str | None, api: Api = "chat", n: int = 1
) -> Verdict:
    """What the body of a 200 amounts to."""
    if (reply := _read(body, streamed, api)) is None:
        return Verdict("error")
    texts = ["".join(pieces) for pieces in reply.choices]
    if expected is not None and not all(map(expected.startswith, texts)):
        return Verdict("wrong")
    if reply.error:
        return Verdict("error" if streamed else "cut")  # SDKs raise only for the first
    if not reply.finished or len(texts) < n or min(map(len, texts)) < len(expected or ""):
        return Verdict("cut")
    return Verdict("delivered", reply.usage)


def tokens_so_far(stream: bytes, scripted: bool, api: Api) -> int:
    """A script's token is a character. Of any other engine's, an event holds at least one."""
    reply = _read(stream[: stream.rfind(b"\n") + 1], True, api)
    pieces = [piece for choice in reply.choices for piece in choice] if reply else []
    return sum(map(len, pieces)) if scripted else len(pieces)


def _read(body: bytes, streamed: bool, api: Api) -> Reply | None:
    try:
        return APIS[api].read(b"[%s]" % (b",".join(_DATA.findall(body)) if streamed else body))
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return None
