"""Ends an attempt that has lost its part of a budget, wherever it is waiting."""

import asyncio

from gateway.calls.output import Reader
from gateway.http.writer import Writer
from gateway.policy.reasons import Refusal


class Eviction:
    __slots__ = ("_task", "_writer", "reader", "refusal")

    def __init__(self, writer: Writer) -> None:
        self.reader: Reader | None = None
        self.refusal: Refusal | None = None
        """Set if the attempt's task has been cancelled for it."""
        self._task = asyncio.current_task()
        self._writer = writer

    def __call__(self, refusal: Refusal) -> None:
        if self._task is None or self.refusal:
            return
        if reader := self.reader:
            stuck = self._writer.paused or reader.complete
            reader.complete = False
            reader.fail(refusal)
            if not stuck:
                return  # its client is reading, and can be told in the ordinary way
        self.refusal = refusal
        self._task.cancel()

    def caused_cancellation(self) -> bool:
        """If so, and the client has not left as well, the task may go on."""
        return bool(self.refusal and self._task and not self._task.uncancel())

    def disarm(self) -> None:
        self._task = self.reader = None
