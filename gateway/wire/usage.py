"""The one count of a call's tokens: the engine's where it gives one, or else an estimate."""

import math
from typing import NamedTuple

import msgspec

from gateway.policy.estimates import FIRST_GUESS_CHARS_PER_TOKEN

MAX_TOKENS = 2**31  # a larger figure is no count
_TEXT_FIELDS = {"content", "text", "reasoning", "reasoning_content", "thinking", "refusal"}
_TEXT_FIELDS |= {"arguments", "partial_json", "transcript"}

type _Figure = int | float | None


class Usage(NamedTuple):
    prompt: int
    """Cached or not."""
    output: int
    """Reasoning and every choice included."""
    estimated: bool = False

    @property
    def total(self) -> int:
        return self.prompt + self.output


class Reported(msgspec.Struct, gc=False):
    """A reply's `usage`. Each API has some of these, and its own way of adding them up."""

    prompt_tokens: _Figure = None
    completion_tokens: _Figure = None
    total_tokens: _Figure = None
    input_tokens: _Figure = None
    output_tokens: _Figure = None
    cache_read_input_tokens: _Figure = None
    cache_creation_input_tokens: _Figure = None


class Meter:
    """Counts one reply as it passes."""

    __slots__ = ("_output", "_reported_at", "pieces", "prompt", "size")

    def __init__(self) -> None:
        self.pieces = 0
        """Events that carried output. Each has at least one token."""
        self.size = 0
        """Bytes of generated text."""
        self.prompt: int | None = None
        """As the engine reported it."""
        self._output: int | None = None
        self._reported_at = (0, 0)

    def report(self, prompt: _Figure, output: _Figure) -> None:
        """Take the engine's running totals."""
        if prompt and 0 < prompt < MAX_TOKENS:
            self.prompt = int(prompt)
        if output and 0 < output < MAX_TOKENS:
            self._output, self._reported_at = int(output), (self.pieces, self.size)

    def count(self, output: object) -> None:
        """Add a piece of output, of any shape."""
        self.pieces += 1
        unseen = [output]
        while unseen:
            match unseen.pop():
                case str(text):
                    self.size += len(text.encode())
                case list(parts):
                    unseen += parts
                case dict(fields):
                    unseen += (
                        value
                        for name, value in fields.items()
                        if name in _TEXT_FIELDS or not isinstance(value, str)
                    )

    def usage(self, estimated_prompt: int) -> Usage:
        """What the engine last reported, plus an estimate of the output that came after it."""
        pieces, size = self._reported_at
        tokens = math.ceil((self.size - size) / FIRST_GUESS_CHARS_PER_TOKEN)
        unreported = max(self.pieces - pieces, tokens)
        estimated = self.prompt is None or unreported > 0
        return Usage(self.prompt or estimated_prompt, (self._output or 0) + unreported, estimated)
