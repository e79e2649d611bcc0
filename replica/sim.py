"""The timing model's runner: it sleeps for as long as a step would take, and reads a script."""

import asyncio
import time

from replica import script
from replica.request import ChatRequest, Prompt, Request
from replica.schedule import Schedule
from replica.sequence import Plan, Sampling, Sequence, Tokens
from replica.text import END, ByteTokenizer, Tokenizer
from replica.timing import Timing


class SimRunner:
    def __init__(self, timing: Timing, context: int, speedup: float = 1.0) -> None:
        self.tokenizer: Tokenizer = ByteTokenizer()
        self.context = context
        self.schedule = Schedule()
        self.slowdown = 1.0
        self.stepping = asyncio.Event()
        self.stepping.set()
        self._timing = timing
        self._speedup = speedup

    def sequences(self, request: Request, prompt: Prompt) -> list[Sequence]:
        turns = prompt.turns
        text = next((turn.content for turn in reversed(turns) if turn.role == "user"), "")
        if isinstance(request, ChatRequest) and request.ending == "continue":
            text += turns[-1].content if turns[-1].role != "user" else ""
        length = script.directed_length("\n".join(turn.content for turn in turns))
        words, whole = script.remainder(
            text, None if request.ignore_eos else length, prompt.max_tokens
        )
        sampling = Sampling(script=words.encode() or (END,))
        sequences = [
            Sequence(prompt.tokens, len(sampling.script), sampling) for _ in range(request.samples)
        ]
        for sequence in sequences:
            sequence.finish_at_limit = "stop" if whole else "length"
            sequence.arrived = time.monotonic()
        return sequences

    async def run(self, plan: Plan) -> list[Tokens]:
        duration = self._timing.duration(plan) * self.slowdown / self._speedup
        now = time.monotonic()
        await asyncio.sleep(self.schedule.begin(duration, plan[0].sequence.arrived, now) - now)
        if not self.stepping.is_set():
            await self.stepping.wait()
            self.schedule.resume(time.monotonic())
        self.schedule.end(time.monotonic())
        outputs: list[Tokens] = []
        for chunk in plan:
            sequence = chunk.sequence
            said = sequence.output_tokens
            outputs.append(sequence.sampling.script[said : said + chunk.yields])
        return outputs
