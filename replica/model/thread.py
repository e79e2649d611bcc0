"""The thread that steps are computed on.

`run_in_executor` does the same through two chained futures and their locks, which makes a TinyGPT
step for one sequence about 7% slower.
"""

import asyncio
import atexit
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import TypeVar

T = TypeVar("T")


class StepThread:
    def __init__(self, setup: Callable[[], None]) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._jobs.put(setup)
        self._thread = Thread(target=self._serve, name="step", daemon=True)
        self._thread.start()
        atexit.register(self._stop)  # torch aborts the process if Python exits during a step

    def call(self, work: Callable[[], T]) -> asyncio.Future[T]:
        outcome = asyncio.get_running_loop().create_future()
        self._jobs.put(partial(_do, work, outcome))
        return outcome

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # an idle thread must not keep a model alive

    def _stop(self) -> None:
        self._jobs.put(None)
        self._thread.join()


def _do(work: Callable[[], T], outcome: asyncio.Future[T]) -> None:
    try:
        settle = partial(outcome.set_result, work())
    except Exception as error:
        settle = partial(outcome.set_exception, error)
    with suppress(RuntimeError):  # the loop has closed meanwhile
        outcome.get_loop().call_soon_threadsafe(lambda: outcome.cancelled() or settle())
