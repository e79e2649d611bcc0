"""A Hugging Face tokenizer and its chat template, applied as transformers applies them."""

import uuid
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from replica.errors import RequestError
from replica.sequence import Tokens
from replica.text import Ending, Turn


class HubTokenizer:
    def __init__(self, folder: Path, config: dict[str, Any], stop_tokens: frozenset[int]) -> None:
        definition = (folder / "tokenizer.json").read_text("utf-8-sig")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition).compile()
        except ValueError as error:
            raise ValueError(f"tokenizer.json: {error}") from None
        self._template = _chat_template(folder, config)
        self.stop_tokens = stop_tokens
        self.longest_token: int = max(map(len, self._tokenizer.get_vocab()))

    def encode(self, text: str, *, special: bool = True) -> Iterable[int]:
        return self._tokenizer.encode(
            text, add_special_tokens=special, padding=None, truncation=None
        ).ids

    def encode_chat(self, turns: list[Turn], ending: Ending) -> Iterable[int]:
        if self._template is None:
            raise RequestError("This model has no chat template: use /v1/completions.")
        messages = [turn._asdict() for turn in turns]
        seam = uuid.uuid4().hex  # marks where the last message ends, whatever the template adds
        if ending == "continue":
            messages[-1]["content"] += seam
        try:
            text = self._template.render(messages=messages, add_generation_prompt=ending == "reply")
        except TemplateError as error:
            raise RequestError(f"The chat template refused these messages: {error}") from None
        return self.encode(text.partition(seam)[0], special=False)

    def decoder(self, context: Iterable[int]) -> Callable[[Tokens], str]:
        stream = self._tokenizer.decode_stream(list(context), skip_special_tokens=True)

        def decode(tokens: Tokens) -> str:
            nonlocal stream
            try:
                return stream.step(tokens) or ""
            except Exception:  # bytes that are not UTF-8 changed text that has already been sent
                stream = self._tokenizer.decode_stream(skip_special_tokens=True)
                return stream.step(tokens) or ""

        return decode


def _chat_template(folder: Path, config: dict[str, Any]) -> Template | None:
    file = folder / "chat_template.jinja"
    source = file.read_text("utf-8-sig") if file.exists() else config.get("chat_template")
    if isinstance(source, list):
        source = {named["name"]: named["template"] for named in source}.get("default")
    if source is None:
        return None
    names = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and token
    }
    names |= {"raise_exception": _refuse, "strftime_now": lambda f: datetime.now().strftime(f)}
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        return environment.from_string(source, globals=names | {"tools": None, "documents": None})
    except TemplateError as error:
        raise ValueError(f"chat template: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
