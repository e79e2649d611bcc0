"""The little that the gateway needs to know of a request body. The body itself is never rebuilt."""

import re
from bisect import bisect_right
from dataclasses import dataclass

import msgspec
from msgspec import Raw
from xxhash import xxh3_64, xxh3_64_intdigest

from gateway.policy.estimates import Demand
from gateway.policy.prefixes import CUTS
from gateway.policy.reasons import Reason, Refused
from gateway.wire.endpoints import Api
from gateway.wire.untrusted import Unreadable, decode

MAX_CHOICES = 4096  # only a bound on the estimate: the engine has its own limit
MAX_COMMAS = 2**18  # in a batch that is worth counting: each prompt takes memory to decode
_ABSENT = Raw()
_Scalar = str | int | float | bool | None
_MEDIA = re.compile(rb'(?:data"\s*:\s*"|;base64,)(?=[\w+/\\]{256})')
_FORM_MODEL = re.compile(rb'name="model"\r\n(?:[^\r\n]{1,256}\r\n){0,4}\r\n([^\r\n]{1,256})\r\n')
_TOKEN_IDS = re.compile(rb"[\[\s]+\d")
_BATCH = re.compile(rb'\[\s*["\[]')  # of prompts, each of which gets its own choices


class _Fields(msgspec.Struct, gc=False):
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
_decode_batch = msgspec.json.Decoder(list[Raw]).decode


@dataclass(slots=True)
class Summary:
    demand: Demand
    model: str | None = None
    previous_response: str | None = None
    stores_response: bool = False


def summarise(api: Api, body: bytes, content_type: str, session: str | None) -> Summary:
    if api is Api.OPAQUE and not (body and "json" in content_type):
        match = _FORM_MODEL.search(body)
        model = match[1].decode(errors="replace") if match else None
        return Summary(Demand(media=bool(body), ceiling=0), model)
    try:
        fields = decode(body, _decode)
    except Unreadable as error:
        raise Refused.because(Reason.INVALID_REQUEST, f"the JSON body: {error}") from None
    summary = Summary(_demand(api, fields, body, session))
    if isinstance(fields.model, str):
        summary.model = fields.model
    if api is Api.RESPONSES:
        if fields.background:
            raise Refused.because(Reason.INVALID_REQUEST, "`background` escapes the queue")
        summary.stores_response = fields.store is not False
        if fields.previous_response_id is not None:
            summary.previous_response = str(fields.previous_response_id)
    return summary


def with_fields(body: bytes, **changes: object) -> bytes:
    """A body with some top-level fields replaced, and all the others as they were written."""
    return msgspec.json.encode(msgspec.json.decode(body, type=dict[str, Raw]) | changes)


def _demand(api: Api, fields: _Fields, body: bytes, session: str | None) -> Demand:
    parts = (fields.tools, fields.system, fields.instructions, fields.messages, fields.prompt)
    text = b"".join((*parts, fields.input)) or body  # in the order in which templates render them
    demand = Demand(len(text), streamed=bool(fields.stream))
    if _TOKEN_IDS.match(text):
        demand.chars, demand.token_ids = 0, text.count(b",") + 1
    elif len(text) > CUTS[0]:
        _price_media(demand, text)
    if api in (Api.POOLING, Api.OPAQUE):
        demand.ceiling = 0
        return demand
    ceiling = fields.max_completion_tokens or fields.max_output_tokens or fields.max_tokens
    if isinstance(ceiling, int) and 0 < ceiling < 2**31:
        demand.ceiling = ceiling
    if isinstance(fields.n, int) and fields.n > 1:
        demand.choices = min(fields.n, MAX_CHOICES)
    if api is Api.COMPLETIONS and _BATCH.match(fields.prompt):
        prompts = (
            len(_decode_batch(fields.prompt)) if text.count(b",") < MAX_COMMAS else MAX_CHOICES
        )
        demand.choices = min(demand.choices * prompts, MAX_CHOICES)
    if demand.chars >= CUTS[0]:
        demand.prefix = _prefix(text)
    if name := session or fields.prompt_cache_key:
        demand.session = xxh3_64_intdigest(str(name).encode(errors="replace"))
    return demand


def _price_media(demand: Demand, text: bytes) -> None:
    """Count inline images and audio by the piece, not by the length of their encoding."""
    if all(text.find(b" ", at, at + 256) >= 0 for at in range(0, len(text) - 256, 2048)):
        return  # an encoding that is long enough to matter shows as a stretch with no spaces
    if b"base64" not in text and b"input_audio" not in text:
        return
    at = 0
    while match := _MEDIA.search(text, at):
        at = text.index(b'"', match.end())
        demand.chars -= at - match.end()
        demand.media += 1


def _prefix(text: bytes) -> tuple[int, ...]:
    digest, view, start, hashes = xxh3_64(), memoryview(text), 0, []
    for cut in CUTS[: bisect_right(CUTS, len(text))]:
        digest.update(view[start:cut])
        hashes.append(digest.intdigest())
        start = cut
    return tuple(hashes)
