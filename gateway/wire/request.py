"""The little that the gateway needs to know of a request body."""

import re
from bisect import bisect_right
from codecs import BOM_UTF8
from dataclasses import dataclass

import msgspec
from msgspec import Raw
from xxhash import xxh3_64, xxh3_64_intdigest

from gateway.policy.estimates import Demand
from gateway.policy.prefixes import CUTS
from gateway.policy.reasons import Reason, Refused
from gateway.wire import forms
from gateway.wire.edits import Editable, Edits, asking_for_usage, join, without_controls
from gateway.wire.endpoints import Api
from gateway.wire.untrusted import Unreadable, decode

MAX_CHOICES = 4096  # only a bound on the estimate: the engine has its own limit
MAX_COMMAS = 2**18  # in an array that is worth splitting: each item takes memory to decode
SAMPLE = 2048  # bytes
_ABSENT = Raw()
_Scalar = str | int | float | bool | None
_MEDIA = re.compile(rb'(?:data"\s*:\s*"|;base64,)[\w+/\\]{32}')
_TOKEN_IDS = re.compile(rb"[\[\s]{1,4096}+\d")
_BATCH = re.compile(rb'\[\s{0,4096}+["\[]')  # of prompts, each of which gets its own choices


class _Fields(Editable, gc=False):
    """Values are left for the engine to check, and all that can be large is skipped."""

    model: _Scalar = None
    stream: _Scalar = None
    n: _Scalar = None
    max_tokens: _Scalar = None
    max_completion_tokens: _Scalar = None
    max_output_tokens: _Scalar = None
    prompt_cache_key: _Scalar = None
    previous_response_id: _Scalar = None
    background: _Scalar = None
    store: _Scalar = None
    tools: Raw = _ABSENT
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    messages: Raw = _ABSENT
    prompt: Raw = _ABSENT
    input: Raw = _ABSENT


_decode = msgspec.json.Decoder(_Fields).decode
_decode_items = msgspec.json.Decoder(list[Raw]).decode


@dataclass(slots=True)
class Summary:
    demand: Demand
    model: str | None = None
    previous_response: str | None = None
    stores_response: bool = False
    removals: Edits | None = None
    """What takes the engine controls out of the body."""
    usage_options: Raw | None = None
    """`stream_options` that ask for usage, if it is a stream that does not."""


def summarise(api: Api, body: bytes, content_type: str, session: str | None) -> Summary:
    if api is Api.OPAQUE and not _is_json(body, content_type):
        model = forms.field(body, content_type, "model")
        return Summary(Demand(media=bool(body), ceiling=0), model)
    try:
        fields = decode(body, _decode)
        summary = Summary(_demand(api, fields, body, session), removals=without_controls(fields))
        if fields.stream in (True, "true") and api in (Api.CHAT, Api.COMPLETIONS):
            summary.usage_options = asking_for_usage(fields)
    except Unreadable as error:
        raise Refused.because(Reason.INVALID_REQUEST, f"the JSON body: {error}") from None
    if isinstance(fields.model, str):
        summary.model = fields.model
    if api is Api.RESPONSES:
        if fields.background:
            raise Refused.because(Reason.INVALID_REQUEST, "`background` escapes the queue")
        summary.stores_response = fields.store is not False
        if fields.previous_response_id is not None:
            summary.previous_response = str(fields.previous_response_id)
    return summary


def items(array: Raw) -> list[Raw] | None:
    """None if there may be too many to decode."""
    text = join(array)
    return decode(text, _decode_items) if text.count(b",") < MAX_COMMAS else None


def _is_json(body: bytes, content_type: str) -> bool:
    """Engines also parse a body that is labelled otherwise, or not at all."""
    opening = body[:SAMPLE].removeprefix(BOM_UTF8).translate(None, b" \t\r\n")[:2]
    return bool(body) and ("json" in content_type.lower() or b'{"'.startswith(opening))


def _integer(value: _Scalar) -> int:
    """Engines take `2.0` and `"2"` for 2. What is no number counts as 0."""
    try:
        return int(float(value or 0))
    except ValueError, OverflowError:
        return 0


def _demand(api: Api, fields: _Fields, body: bytes, session: str | None) -> Demand:
    parts = (fields.tools, fields.system, fields.instructions, fields.messages, fields.prompt)
    text = join(*parts, fields.input) or body  # in the order in which templates render them
    demand = Demand(len(text), streamed=bool(fields.stream), tools=len(fields.tools) > 4)
    if _TOKEN_IDS.match(text):
        demand.chars, demand.token_ids = 0, text.count(b",") + 1
    elif len(text) > CUTS[0]:
        _price_media(demand, text)
    if demand.chars and b"\\" in text:
        demand.escapes = _escapes(text) * demand.chars // len(text)
    if api in (Api.POOLING, Api.OPAQUE):
        demand.ceiling = 0
        return demand
    ceiling = fields.max_completion_tokens or fields.max_output_tokens or fields.max_tokens
    if 0 < (ceiling := _integer(ceiling)) < 2**31:
        demand.ceiling = ceiling
    if (choices := _integer(fields.n)) > 1:
        demand.choices = min(choices, MAX_CHOICES)
    if api is Api.COMPLETIONS and _BATCH.match(fields.prompt):
        batch = items(fields.prompt)
        prompts = MAX_CHOICES if batch is None else len(batch)
        demand.choices = min(demand.choices * prompts, MAX_CHOICES)
    if demand.chars >= CUTS[0]:
        demand.prefix = _prefix(text)
    if name := session or fields.prompt_cache_key:
        demand.session = xxh3_64_intdigest(str(name).encode(errors="replace"))
    return demand


def _escapes(text: bytes) -> int:
    """How many characters are written as `\\uXXXX`, going by up to eight samples."""
    step = max(len(text) // 8, SAMPLE)
    found = sum(text.count(b"\\u", at, at + SAMPLE) for at in range(0, len(text), step))
    return found * step // SAMPLE


def _price_media(demand: Demand, text: bytes) -> None:
    """Count inline images and audio by the piece, not by the length of their encoding.

    The text is sampled: an encoding that is long enough to matter shows as a run with no spaces.
    """
    done = 0
    for at in range(0, len(text) - 256, 2048):
        if at < done or text.find(b" ", at, at + 256) >= 0 or text.find(b'"', at, at + 256) >= 0:
            continue
        start, done = text.rfind(b'"', done, at) + 1, text.find(b'"', at)
        if done < 0:
            return
        if _MEDIA.search(text, max(start - 32, 0), start + 128) and text.find(b" ", at, done) < 0:
            demand.chars -= done - start
            demand.media += 1


def _prefix(text: bytes) -> tuple[int, ...]:
    digest, view, start, hashes = xxh3_64(), memoryview(text), 0, []
    for cut in CUTS[: bisect_right(CUTS, len(text))]:
        digest.update(view[start:cut])
        hashes.append(digest.intdigest())
        start = cut
    return tuple(hashes)
