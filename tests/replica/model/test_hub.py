"""A tiny Llama written by transformers, then read by both transformers and the replica."""

import json
import shutil
from functools import partial

import pytest
import torch

from replica.blocks import BlockPool
from replica.errors import StartupError
from replica.model import hub
from replica.model.runner import TorchRunner, load
from replica.scheduler import Scheduler
from replica.sequence import Sequence
from replica.text import Turn
from tests.replica.support import CHAT, assistant, serving, user

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
{{ message.role }}: {{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant: {% endif %}"""


@pytest.fixture(scope="module")
def written(tmp_path_factory, transformers):
    folder = tmp_path_factory.mktemp("llama")
    transformers("write_llama", folder, TEMPLATE)
    return folder


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "llama")


def edit(path, **changes):
    """Change a JSON file's keys; None removes one."""
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))


@pytest.fixture
def their_tokenizer(folder, transformers):
    return partial(transformers, "tokenizer", folder)


async def test_greedy_chat_equals_transformers_and_ends_at_an_eos_token(
    folder, device, transformers, their_tokenizer
):
    messages = [user("the tide")]
    prompt = their_tokenizer(
        "apply_chat_template", messages, add_generation_prompt=True, return_dict=False
    )
    tokens = transformers("generate", folder, prompt, 20)
    edit(folder / "generation_config.json", eos_token_id=[1, tokens[10]])

    pool = BlockPool(16)
    async with serving(load(str(folder), pool, None, device, 1), pool) as replica:
        options = {"messages": messages, "max_tokens": 20, "temperature": 0}
        whole = await replica.answer(CHAT, ignore_eos=True, **options)
        ended = await replica.answer(CHAT, **options)
        refused = await replica.post(CHAT, messages=[{"role": "tool", "content": "x"}])
        assert (refused.status, "no tools here" in await refused.text()) == (400, True)
    expected = their_tokenizer("decode", tokens, skip_special_tokens=True).rstrip("\ufffd")
    assert whole["choices"][0]["message"]["content"] == expected
    assert ended["choices"][0]["finish_reason"] == "stop"
    assert ended["usage"]["completion_tokens"] == tokens.index(tokens[10]) + 1


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
        {"rope_parameters": None, "rope_theta": 500, "rope_scaling": LLAMA3},
        {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ],
)
def test_rope_settings_mean_what_they_do_in_transformers(folder, rope, transformers):
    edit(folder / "config.json", **rope)
    scheduler = Scheduler(BlockPool(16))
    scheduler.add(Sequence(range(100), 1))
    logits = TorchRunner(hub.checkpoint(str(folder)), scheduler.pool).model.logits(scheduler.plan())
    expected = transformers("logits", range(100), folder)[-1:]
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("ending", ["reply", "continue", "closed"])
@pytest.mark.parametrize("saved", ["as is", "on Windows", "in the tokenizer's config"])
def test_prompts_are_tokenised_as_in_transformers(folder, ending, saved, their_tokenizer):
    messages = [user("{{ 1 }}"), assistant("the ")]
    chat = their_tokenizer(
        "apply_chat_template",
        messages,
        add_generation_prompt=ending == "reply",
        continue_final_message=ending == "continue",
        return_dict=False,
    )
    text = their_tokenizer("encode", "the tide")
    if saved == "on Windows":
        for file in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
            file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    elif saved != "as is":
        (folder / "chat_template.jinja").unlink()
        edit(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    ours = hub.checkpoint(str(folder)).tokenizer
    assert ours.encode_chat([Turn(**each) for each in messages], ending) == chat
    assert ours.encode("the tide") == text


@pytest.mark.parametrize("options", [{}, {"add_special_tokens": False}])
async def test_tokenize_adds_special_tokens_as_transformers_does(folder, options, their_tokenizer):
    pool = BlockPool(16)
    async with serving(load(str(folder), pool, None, "cpu", 1), pool) as replica:
        answer = await replica.answer("/tokenize", prompt="the tide", **options)
    assert answer["tokens"] == their_tokenizer("encode", "the tide", **options)


def test_a_character_of_several_tokens_comes_out_whole(folder):
    tokenizer = hub.checkpoint(str(folder)).tokenizer
    decode = tokenizer.decoder(tokenizer.encode("é"))
    assert [decode([token]) for token in tokenizer.encode("🌊!")] == ["", "", "", "", "🌊", "!"]


@pytest.mark.parametrize(
    ("change", "clue"),
    [
        ({"model_type": "gpt2"}, "only 'llama'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"tie_word_embeddings": False}, "lm_head"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(folder, change, clue):
    edit(folder / "config.json", **change)
    with pytest.raises(StartupError, match=clue):
        hub.checkpoint(str(folder))


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("{")])
def test_a_missing_or_damaged_file_is_named(folder, file, damage):
    damage(folder / file)
    with pytest.raises(StartupError, match=file):
        hub.checkpoint(str(folder))


def test_a_mistyped_folder_and_too_long_a_context_are_refused(folder):
    with pytest.raises(StartupError, match="not a folder"):
        hub.checkpoint(str(folder / "missing"))
    with pytest.raises(StartupError, match="256 tokens"):
        load(str(folder), BlockPool(99), 257, "cpu", 1)
