"""What a body says about its size, read without decoding what can be large."""

import json
import tracemalloc

import pytest

from gateway.policy.reasons import Refused
from gateway.wire.endpoints import Api
from gateway.wire.request import MAX_CHOICES, summarise

CLIP = "QUJD" * 10_000


def demand(api, **fields):
    return summarise(api, json.dumps(fields).encode(), "application/json", None).demand


@pytest.mark.parametrize(
    ("api", "fields", "ceiling"),
    [
        (Api.CHAT, {"messages": [{"content": "x" * 1000}], "max_completion_tokens": 7}, 7),
        (Api.COMPLETIONS, {"prompt": "x" * 1000}, None),
        (Api.RESPONSES, {"instructions": "x" * 500, "input": "x" * 500, "max_output_tokens": 7}, 7),
        (Api.MESSAGES, {"system": "x" * 500, "tools": ["x" * 500], "max_tokens": 7}, 7),
        (Api.POOLING, {"input": ["x" * 500] * 2}, 0),
    ],
)
def test_each_api_has_its_prompt_and_its_ceiling_found(api, fields, ceiling):
    found = demand(api, metadata={"not": "prompt" * 100}, **fields)
    assert (found.chars, found.ceiling) == (pytest.approx(1000, abs=30), ceiling)


def test_token_ids_are_counted():
    found = demand(Api.COMPLETIONS, prompt=[[1, 22, 333], [4]], n=2)
    assert (found.chars, found.token_ids, found.choices) == (0, 4, 4)


@pytest.mark.parametrize(
    "part",
    [
        {"image_url": {"url": f"data:image/png;base64,{CLIP}"}},
        {"input_audio": {"data": CLIP, "format": "wav"}},
        {"source": {"type": "base64", "data": CLIP}},
    ],
)
def test_media_is_counted_by_the_piece(part):
    found = demand(Api.CHAT, messages=[{"content": [part, part]}])
    assert (found.media, found.chars < 200) == (2, True)


def test_a_body_of_a_million_tiny_parts_is_not_decoded_into_as_many_objects():
    parts = b"[" + b"[]," * 1_000_000 + b"[]]"
    tracemalloc.start()
    batch = summarise(Api.COMPLETIONS, b'{"prompt": %s}' % parts, "", None)
    with pytest.raises(Refused):
        summarise(Api.CHAT, b'{"model": %s}' % parts, "", None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (batch.demand.choices, peak < 4 * len(parts)) == (MAX_CHOICES, True)


def test_a_form_that_repeats_a_field_name_is_read_in_one_pass():
    form = b'name="model"\r\n' * 200_000  # a search that backtracked would take hours
    assert summarise(Api.OPAQUE, form, "multipart/form-data", None).model is None


@pytest.mark.parametrize("repeats", [100, 100_000])
def test_escaped_text_is_measured_as_its_utf8_is(repeats):
    text = "привет " * repeats
    assert demand(Api.COMPLETIONS, prompt=text).text == pytest.approx(len(text.encode()), rel=0.05)


@pytest.mark.parametrize(
    ("written", "meant"), [(2, 2), (2.0, 2), ("2", 2), ("two", None), ("inf", None)]
)
def test_numbers_are_read_as_engines_read_them(written, meant):
    found = demand(Api.CHAT, n=written, max_tokens=written)
    assert (found.choices, found.ceiling) == (meant or 1, meant)


@pytest.mark.parametrize("kind", ["Application/JSON", "", "text/plain"])
@pytest.mark.parametrize("padding", [0, 10_000])
def test_json_on_an_audio_path_loses_its_controls_whatever_its_label(kind, padding):
    body = b" " * padding + b'{ "model": "m", "priority": -1}'
    summary = summarise(Api.OPAQUE, body, kind, None)
    assert (summary.model, "priority" in summary.removals) == ("m", True)


def test_raw_audio_is_not_taken_for_json():
    assert summarise(Api.OPAQUE, b"{\0\1\2", "audio/pcm", None).demand.media
