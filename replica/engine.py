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
from replica.request import Request
from replica.scheduler import Scheduler
from replica.sequence import Finish, Plan, Sequence
from replica.text import Tokenizer

log = logging.getLogger(__name__)


class Runner(Protocol):
    """A model: the real one or the timing model."""

    tokenizer: Tokenizer
    context: int

    def sequence(self, request: Request) -> Sequence:
        """The sequence that answers a request."""

    async def run(self, plan: Plan) -> list[int]:
        """Execute a step. For each chunk, return the token that follows it, or `FAILED`."""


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

    @property
    def unready(self) -> str | None:
        """Why no request is accepted now."""
        return self.fault or ("The engine is shutting down." if self.draining else None)

    def submit(self, request: Request) -> Execution:
        if self.unready:
            raise RequestError(self.unready, 503)
        if self._shedding.refuses(self.scheduler):
            raise RequestError("The engine is overloaded.", 503)
        sequence = self.runner.sequence(request)
        execution = Execution(sequence, self.runner.tokenizer.decoder(sequence.tokens), request)
        self.scheduler.add(sequence)
        self._executions[sequence] = execution
        self.idle.clear()
        self._work.set()
        return execution

    def end(self, execution: Execution, reason: Finish = "abort") -> None:
        """Take an execution out of the engine, if it is still there."""
        if self._executions.pop(execution.sequence, None):
            self.scheduler.finish(execution.sequence, reason)
            if not self._executions:
                self.idle.set()

    def halt(self, fault: str) -> None:
        """Fail every request, and refuse new ones from now on."""
        self.fault = fault
        for execution in list(self._executions.values()):
            self._fail(execution, fault)

    async def run(self) -> None:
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

    def _deliver(self, advanced: list[Sequence]) -> None:
        for sequence in advanced:
            execution = self._executions[sequence]
            if sequence.finish == "error":
                self._fail(execution, "The model's output for this request was not finite.")
            elif finish := execution.advance():
                self.end(execution, finish)

    def _fail(self, execution: Execution, error: str) -> None:
        execution.fail(error)
        self.end(execution, "error")
