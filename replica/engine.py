"""The step loop: plan, run, commit, and hand each new token's text to whoever asked for it.

Everything here runs on the event loop. Only `Runner.run` takes time, and it is awaited, so requests
may arrive, leave and be measured while a step is being computed.
"""

import asyncio
import logging
from dataclasses import dataclass
from typing import Protocol

from replica.errors import RequestError
from replica.execution import Execution
from replica.request import Prompt, Request
from replica.scheduler import Scheduler
from replica.sequence import Finish, Plan, Sequence, Tokens
from replica.text import Tokenizer

log = logging.getLogger(__name__)

# Writing to a socket costs more than all of a simulated step's other work on a sequence. So the
# engine pauses between rounds of writes, and steps that are shorter than the pause share a write.
PAUSE_PER_WRITE = 100e-6  # seconds; several times what a write costs
LONGEST_PAUSE = 0.012  # under a step of the GPU model, which at its own speed is never held up


class Runner(Protocol):
    """A model: the real one or the timing model."""

    tokenizer: Tokenizer
    context: int

    def sequences(self, request: Request, prompt: Prompt) -> list[Sequence]:
        """The `n` sequences that answer one of a request's prompts."""

    async def run(self, plan: Plan) -> list[Tokens]:
        """Execute a step. For each chunk, return the tokens that it yields, or `[FAILED]`."""


@dataclass(frozen=True, slots=True)
class Shedding:
    """The engine's own admission rule: refuse at so many waiting, or at such a share of KV."""

    waiting: int | None = None
    kv: float | None = None

    def refuses(self, scheduler: Scheduler) -> bool:
        return (self.waiting is not None and len(scheduler.waiting) >= self.waiting) or (
            self.kv is not None and scheduler.pool.usage >= self.kv
        )


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, shedding: Shedding) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.fault: str | None = None
        self.draining = False
        self.idle = asyncio.Event()
        self.idle.set()
        self._shedding = shedding
        self._executions: dict[Sequence, Execution] = {}
        self._work = asyncio.Event()
        self._unflushed: set[Execution] = set()
        self._output = asyncio.Event()

    @property
    def unready(self) -> str | None:
        """Why no request is accepted now."""
        return self.fault or ("The engine is shutting down." if self.draining else None)

    def submit(self, request: Request) -> Execution:
        if self.unready:
            raise RequestError(self.unready, 503)
        if self._shedding.refuses(self.scheduler):
            raise RequestError("The engine is overloaded.", 503)
        runner = self.runner
        prompts = request.prompts(runner.tokenizer, runner.context)
        sequences = [*runner.sequences(request, prompt) for prompt in prompts]
        execution = Execution(request, sequences, runner.tokenizer)
        self.scheduler.add(*sequences, priority=request.priority)
        self._executions |= dict.fromkeys(sequences, execution)
        self.idle.clear()
        self._work.set()
        return execution

    def end(self, execution: Execution, reason: Finish = "abort") -> None:
        """Take out of the engine whatever is left of an execution."""
        for sequence in execution.sequences:
            self._finish(sequence, reason)

    def halt(self, fault: str) -> None:
        """Fail every request, and refuse new ones from now on."""
        self.fault = fault
        for execution in set(self._executions.values()):
            self._fail(execution, fault)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._step())
            tasks.create_task(self._flush())

    async def _step(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            try:
                while plan := self.scheduler.plan():
                    self._deliver(self.scheduler.commit(plan, await self.runner.run(plan)))
                    await asyncio.sleep(0)  # handlers get a turn, even if the runner never waits
            except Exception as error:
                # A device that has raised once (a CUDA error, say) cannot be trusted again.
                log.exception("a step failed")
                self.halt(f"The engine has failed: {type(error).__name__}.")

    async def _flush(self) -> None:
        while True:
            await self._output.wait()
            self._output.clear()
            pause = min(len(self._unflushed) * PAUSE_PER_WRITE, LONGEST_PAUSE)
            while self._unflushed:
                self._unflushed.pop().flush()
            await asyncio.sleep(pause)

    def _deliver(self, advanced: list[Sequence]) -> None:
        for sequence in advanced:
            execution = self._executions.get(sequence)
            if execution is None:  # another of its sequences has just failed
                continue
            if sequence.finish == "error":
                self._fail(execution, "The model's output for this request was not finite.")
            elif finish := execution.advance(sequence):
                self._finish(sequence, finish)
            if execution.streamed:
                self._unflushed.add(execution)
        if self._unflushed:
            self._output.set()

    def _finish(self, sequence: Sequence, reason: Finish) -> None:
        if self._executions.pop(sequence, None):
            self.scheduler.finish(sequence, reason)
            if not self._executions:
                self.idle.set()

    def _fail(self, execution: Execution, error: str) -> None:
        execution.fail(error)
        self.end(execution, "error")
