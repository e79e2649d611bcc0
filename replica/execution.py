"""A request's output as text, on its way from the step loop to the one handler that reads it."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from replica.request import Request
from replica.sequence import Finish, Sequence
from replica.text import StopStrings


class Delta(NamedTuple):
    text: str
    output_tokens: int  # so far
    finish: Finish | None


class Execution:
    def __init__(self, sequence: Sequence, decode: Callable[[int], str], request: Request) -> None:
        self.sequence = sequence
        self.error = ""
        self._decode = decode
        self._stops = StopStrings(request.stops)
        self._streamed = bool(request.stream)
        self._deltas: list[Delta] = []
        self._readable = asyncio.Event()

    async def read(self) -> list[Delta]:
        """What is new, a delta per token. An unstreamed execution is readable once, at its end."""
        await self._readable.wait()
        self._readable.clear()
        deltas, self._deltas = self._deltas, []
        return deltas

    def advance(self) -> Finish | None:
        """Pass on the sequence's newest token. Returns the reason to end, if there is one."""
        finish = self.sequence.finish
        text = self._stops.feed(self._decode(self.sequence.tokens[-1]), last=bool(finish))
        if self._stops.stopped:
            finish = "stop"
        if text or finish:
            self._put(text, finish)
        return finish

    def fail(self, error: str) -> None:
        self.error = error
        self._put("", "error")

    def _put(self, text: str, finish: Finish | None) -> None:
        self._deltas.append(Delta(text, self.sequence.output_tokens, finish))
        if self._streamed or finish:
            self._readable.set()
