"""The only changes that a request body undergoes. Every other value stays as it was written."""

import io
from itertools import count
from operator import attrgetter

import msgspec
from msgspec import Raw

from gateway.wire.untrusted import Misshapen, decode

MAX_FIELDS = 1024  # of an object that has to be rebuilt. The APIs have about a hundred
COPY_STEP = 2**20
REMOVED = Raw()

type Edits = dict[str, object]


class _Controls(msgspec.Struct, gc=False):
    """Fields that steer an engine's scheduler, cache or peers, and not the caller's own output."""

    priority: Raw = REMOVED
    # vLLM
    request_id: Raw = REMOVED
    kv_transfer_params: Raw = REMOVED
    ec_transfer_params: Raw = REMOVED
    # SGLang
    rid: Raw = REMOVED
    bootstrap_host: Raw = REMOVED
    bootstrap_port: Raw = REMOVED
    bootstrap_room: Raw = REMOVED
    data_parallel_rank: Raw = REMOVED
    routed_dp_rank: Raw = REMOVED
    disagg_prefill_dp_rank: Raw = REMOVED
    session_params: Raw = REMOVED
    custom_logit_processor: Raw = REMOVED
    # llama.cpp and Ollama
    id_slot: Raw = REMOVED
    keep_alive: Raw = REMOVED


class Editable(_Controls, gc=False):
    vllm_xargs: Raw = REMOVED
    """vLLM merges it with `kv_transfer_params` and the like."""
    stream_options: Raw = REMOVED


class _Name(str):
    """A type of its own, so that the decoder reports each one."""


CONTROLS = _Controls.__struct_fields__
_controls = attrgetter(*CONTROLS)
_ASK_FOR_USAGE = Raw(b'{"include_usage":true}')


def without_controls(fields: Editable) -> Edits | None:
    if not (any(_controls(fields)) or fields.vllm_xargs):
        return None
    edits: Edits = dict.fromkeys(CONTROLS, REMOVED)
    if (extra := bytes(fields.vllm_xargs)).startswith(b"{"):
        edits["vllm_xargs"] = Raw(with_fields(extra, **edits))
    return edits


def asking_for_usage(fields: Editable) -> Raw | None:
    """A stream's options with usage turned on. None if it is on, or they are not valid."""
    if (options := bytes(fields.stream_options)) in (b"", b"null"):
        return _ASK_FOR_USAGE
    if not options.startswith(b"{"):
        return None
    if bytes(fields_of(options).get("include_usage", b"null")) not in (b"false", b"null", b"0"):
        return None
    return Raw(with_fields(options, include_usage=True, continuous_usage_stats=REMOVED))


def with_fields(body: bytes, **edits: object) -> bytes:
    """A JSON object with some fields added, replaced or `REMOVED`."""
    new = all(value is not REMOVED and f'"{k}"'.encode() not in body for k, value in edits.items())
    if new and b'"' in body:
        added = msgspec.json.encode(edits)
        return join(memoryview(body)[: body.rindex(b"}")], b",", added[1:])
    fields = fields_of(body) | edits
    return msgspec.json.encode({k: value for k, value in fields.items() if value is not REMOVED})


def join(*parts: bytes | memoryview | Raw) -> bytes:
    """A large copy is made in steps, between which another thread can run."""
    if sum(map(len, parts)) <= COPY_STEP:
        return b"".join(parts)
    whole = io.BytesIO()
    for part in parts:
        view = memoryview(part)
        for start in range(0, len(view), COPY_STEP):
            whole.write(view[start : start + COPY_STEP])
    return whole.getvalue()


def fields_of(body: bytes) -> dict[str, Raw]:
    counter = count(1)

    def named(_: type, name: str) -> _Name:
        if next(counter) > MAX_FIELDS:
            raise Misshapen(f"an object has more than {MAX_FIELDS} fields")
        return _Name(name)

    fields = decode(body, msgspec.json.Decoder(dict[_Name, Raw], dec_hook=named).decode)
    return {str(name): value for name, value in fields.items()}
