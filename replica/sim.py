"""The runner of `--model sim`: it sleeps for as long as the timing model says, and reads a script.

Steps end on a schedule rather than after a sleep each, so a late wake-up is made up by the steps
that follow and capacity does not depend on how busy the CPU is.
"""

import asyncio
import time

from replica import script
from replica.request import ChatRequest, Request
from replica.sequence import Plan, Sampling, Sequence
from replica.text import END, ByteTokenizer, Tokenizer
from replica.timing import Timing

MAX_CATCH_UP = 1.0  # seconds; a process stopped for longer must not resume as an instant engine


class SimRunner:
    def __init__(self, timing: Timing, context: int) -> None:
        self.tokenizer: Tokenizer = ByteTokenizer()
        self.context = context
        self.slowdown = 1.0
        self.stepping = asyncio.Event()
        self.stepping.set()
        self._timing = timing
        self._due = 0.0

    def sequence(self, request: Request) -> Sequence:
        prompt, max_tokens = request.tokenise(self.tokenizer, self.context)
        turns = request.turns()
        text = next((turn.content for turn in reversed(turns) if turn.role == "user"), "")
        if isinstance(request, ChatRequest) and request.ending == "continue":
            text += turns[-1].content if turns[-1].role != "user" else ""
        length = script.directed_length("\n".join(turn.content for turn in turns))
        words, whole = script.remainder(text, None if request.ignore_eos else length, max_tokens)

        tokens = words.encode() or (END,)
        sequence = Sequence(prompt, len(tokens), Sampling(script=tokens))
        sequence.finish_at_limit = "stop" if whole else "length"
        sequence.arrived = time.monotonic()
        return sequence

    async def run(self, plan: Plan) -> list[int]:
        now = time.monotonic()
        await asyncio.sleep(self.schedule(plan, now) - now)
        if not self.stepping.is_set():
            await self.stepping.wait()
            self._due = time.monotonic()
        return [chunk.sequence.sampling.script[chunk.sequence.output_tokens] for chunk in plan]

    def schedule(self, plan: Plan, now: float) -> float:
        """When this step ends. It began when the last one was due, or when work next arrived."""
        began = max(self._due, plan[0].sequence.arrived, now - MAX_CATCH_UP)
        self._due = began + self._timing.duration(plan) * self.slowdown
        return self._due
