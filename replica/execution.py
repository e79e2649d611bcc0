"""A request's output as text, on its way from the step loop to the one handler that reads it."""

import asyncio

from msgspec import Struct

from replica.request import Request
from replica.sequence import Finish, Sequence
from replica.text import StopStrings, Tokenizer


class Delta(Struct, gc=False):
    """What one step added to one choice."""

    index: int
    text: str
    output_tokens: int  # so far
    finish: Finish | None = None
    stop_string: str | None = None


class Choice:
    """Turns one sequence's tokens into deltas."""

    def __init__(
        self, index: int, sequence: Sequence, tokenizer: Tokenizer, stops: list[str]
    ) -> None:
        self._index = index
        self._sequence = sequence
        self._decode = tokenizer.decoder(sequence.tokens)
        self._said = 0  # tokens
        self._stops = StopStrings(stops) if stops else None

    def advance(self) -> Delta:
        sequence, before = self._sequence, self._said
        self._said, finish = sequence.output_tokens, sequence.finish
        tokens = sequence.tokens[sequence.prompt_tokens + before :]
        if not self._stops:
            return Delta(self._index, self._decode(tokens), self._said, finish)
        text = ""
        for said, token in enumerate(tokens, before + 1):
            text += self._stops.feed(
                self._decode([token]), last=bool(finish) and said == self._said
            )
            if self._stops.found:  # the step's later tokens are dropped, as in vLLM
                return Delta(self._index, text, said, "stop", self._stops.found)
        return Delta(self._index, text, self._said, finish)


class Execution:
    """A request in the engine: `n` sequences for each of its prompts, in the order of choices."""

    def __init__(self, request: Request, sequences: list[Sequence], tokenizer: Tokenizer) -> None:
        self.sequences = sequences
        self.error = ""
        self._unfinished = {
            sequence: Choice(index, sequence, tokenizer, request.stops)
            for index, sequence in enumerate(sequences)
        }
        self.streamed = bool(request.stream)
        self._started = False
        self._deltas: list[Delta] = []
        self._readable = asyncio.Event()

    @property
    def done(self) -> bool:
        return not self._unfinished

    async def read(self) -> list[Delta]:
        """What is new. An unstreamed execution is readable once, at its end."""
        await self._readable.wait()
        self._readable.clear()
        deltas, self._deltas = self._deltas, []
        return deltas

    def advance(self, sequence: Sequence) -> Finish | None:
        """Take a sequence's newest tokens. Returns its reason to end, if there is one.

        The reader is woken for the first tokens and for the last. Others wait for `flush`.
        """
        delta = self._unfinished[sequence].advance()
        self._deltas.append(delta)
        if not self._started:
            self._started = True
            self.flush()
        if delta.finish:
            del self._unfinished[sequence]
            if self.done:
                self._readable.set()
        return delta.finish

    def flush(self) -> None:
        if self.streamed and self._deltas:
            self._readable.set()

    def fail(self, error: str) -> None:
        self.error = error
        self._unfinished.clear()
        self._readable.set()
