"""Between text and tokens: the tokenizer interface, the byte tokenizer and stop strings."""

from array import array
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, Protocol

from replica.sequence import Tokens

type Ending = Literal["reply", "continue", "closed"]
"""How a chat prompt ends: by opening a reply, inside its last message, or after it."""


class Turn(NamedTuple):
    role: str
    content: str


class Tokenizer(Protocol):
    longest_token: int  # in characters: lets a huge prompt be refused without tokenising it
    stop_tokens: frozenset[int]

    def encode(self, text: str, *, special: bool = True) -> Iterable[int]:
        """With `special`, also the tokens that the model expects around a prompt."""

    def encode_chat(self, turns: list[Turn], ending: Ending) -> Iterable[int]: ...

    def decoder(self, context: Iterable[int]) -> Callable[[Tokens], str]:
        """A function from the next tokens after `context` to the text that they complete."""


SYSTEM, USER, ASSISTANT, END = range(256, 260)
PRINTABLE = range(0x20, 0x7F)
_TEXT = [chr(token) if token in PRINTABLE else "" for token in range(END + 1)]
_ROLES = {"system": SYSTEM, "developer": SYSTEM, "assistant": ASSISTANT}


class ByteTokenizer:
    """A token per UTF-8 byte. A chat message is its role's token, its text and `END`."""

    longest_token = 1
    stop_tokens = frozenset({END})

    def encode(self, text: str, *, special: bool = True) -> Iterable[int]:
        # Widens each byte to 32 bits in C, where `array` would take them one at a time.
        return array("I", text.encode().decode("latin-1").encode("utf-32"))[1:]  # less the BOM

    def encode_chat(self, turns: list[Turn], ending: Ending) -> Iterable[int]:
        tokens = array("I")
        for role, content in turns:
            tokens.append(_ROLES.get(role, USER))
            tokens.extend(self.encode(content))
            tokens.append(END)
        if ending == "reply":
            tokens.append(ASSISTANT)
        elif ending == "continue":
            tokens.pop()
        return tokens

    def decoder(self, context: Iterable[int]) -> Callable[[Tokens], str]:
        # The models that use this tokenizer say only printable ASCII, so there is no state.
        return lambda tokens: "".join([_TEXT[token] for token in tokens])


class StopStrings:
    """Passes text on up to the stop string that ends first, holding back what may begin one."""

    def __init__(self, stops: list[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._held = ""

    def feed(self, text: str, *, last: bool) -> str:
        text = self._held + text
        if found := [stop for stop in self._stops if stop in text]:
            self.found = min(found, key=lambda stop: text.index(stop) + len(stop))
            return text[: text.index(self.found)]
        safe = len(text) if last else self._first_possible_stop(text)
        self._held = text[safe:]
        return text[:safe]

    def _first_possible_stop(self, text: str) -> int:
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
