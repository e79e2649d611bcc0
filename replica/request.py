"""OpenAI's chat and completion requests, with vLLM's extensions. Unknown fields are ignored."""

from array import array
from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal, NamedTuple

import msgspec
from msgspec import Meta

from replica.errors import RequestError
from replica.text import Ending, Tokenizer, Turn

MAX_SEQUENCES = 1024  # in one request: `n` times its prompts

_Positive = Annotated[int, Meta(ge=1)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]  # matched on every token, so bounded


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Prompt(NamedTuple):
    turns: list[Turn]
    tokens: array[int]
    max_tokens: int  # these fit the context, together with `tokens`


class Request(msgspec.Struct, kw_only=True):
    """What the two endpoints share."""

    default_max_tokens: ClassVar[int | None] = None  # None: the rest of the context

    model: str | None = None
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    ignore_eos: bool = False
    n: _Positive | None = None
    priority: int = 0
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def __post_init__(self) -> None:
        if self.stream_options and not self.stream:
            raise ValueError("`stream_options` needs `stream: true`")
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("`n` must be 1 with a temperature of 0")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def samples(self) -> int:
        return self.n or 1

    def prompts(self, tokenizer: Tokenizer, context: int) -> list[Prompt]:
        conversations = self._conversations()
        if len(conversations) * self.samples > MAX_SEQUENCES:
            raise RequestError(f"`n` times the number of prompts may be at most {MAX_SEQUENCES}.")
        return [self._prompt(turns, tokenizer, context) for turns in conversations]

    def _tokens(self, turns: list[Turn], tokenizer: Tokenizer, context: int) -> array[int]:
        characters = sum(len(turn.content) or 1 for turn in turns)
        if characters > context * tokenizer.longest_token:
            raise _too_long(context, "the prompt alone is longer")
        return array("I", self._encode(turns, tokenizer))

    def _prompt(self, turns: list[Turn], tokenizer: Tokenizer, context: int) -> Prompt:
        tokens = self._tokens(turns, tokenizer, context)
        if not tokens:
            raise RequestError("The prompt is empty.")
        room = context - len(tokens)
        asked = self.max_completion_tokens or self.max_tokens
        if room < (asked or 1):
            raise _too_long(context, f"{len(tokens)} in and {asked or 1} out were requested")
        return Prompt(turns, tokens, asked or min(room, self.default_max_tokens or room))

    def _conversations(self) -> list[list[Turn]]:
        """Each prompt as a conversation. A completion's is one turn."""
        raise NotImplementedError

    def _encode(self, turns: list[Turn], tokenizer: Tokenizer) -> Iterable[int]:
        raise NotImplementedError


class CompletionRequest(Request):
    default_max_tokens: ClassVar[int | None] = 16

    prompt: str | Annotated[list[str], Meta(min_length=1, max_length=MAX_SEQUENCES)]

    def _conversations(self) -> list[list[Turn]]:
        texts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        return [[Turn("user", text)] for text in texts]

    def _encode(self, turns: list[Turn], tokenizer: Tokenizer) -> Iterable[int]:
        return tokenizer.encode(turns[0].content)


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content)
        return self.content or ""


class ChatRequest(Request):
    messages: Annotated[list[Message], Meta(min_length=1)]
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("`continue_final_message` needs `add_generation_prompt: false`")

    @property
    def ending(self) -> Ending:
        if self.continue_final_message:
            return "continue"
        return "reply" if self.add_generation_prompt else "closed"

    def _conversations(self) -> list[list[Turn]]:
        return [[Turn(message.role, message.text) for message in self.messages]]

    def _encode(self, turns: list[Turn], tokenizer: Tokenizer) -> Iterable[int]:
        return tokenizer.encode_chat(turns, self.ending)


class TokenizeRequest(ChatRequest):
    """A chat's `messages`, or else a completion's `prompt`."""

    messages: list[Message] = msgspec.field(default_factory=list)
    prompt: str | None = None
    add_special_tokens: bool = True  # to a prompt; a chat has those of its template

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is None and not self.messages:
            raise ValueError("`prompt` or `messages` is required")

    def tokens(self, tokenizer: Tokenizer, context: int) -> list[int]:
        [turns] = self._conversations() if self.messages else [[Turn("user", self.prompt or "")]]
        return self._tokens(turns, tokenizer, context).tolist()

    def _encode(self, turns: list[Turn], tokenizer: Tokenizer) -> Iterable[int]:
        if self.messages:
            return super()._encode(turns, tokenizer)
        return tokenizer.encode(turns[0].content, special=self.add_special_tokens)


def parse[Body](body: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"Invalid request: {error}") from None


def _too_long(context: int, detail: str) -> RequestError:
    return RequestError(f"This model's maximum context length is {context} tokens, but {detail}.")
