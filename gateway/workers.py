"""Several gateway processes on one port.

They share limits and calls through Redis, like gateways on different machines. Only their metrics
go directly between them, so that those stay complete when Redis is down.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

ANSWER_WITHIN = 5.0
FAILED_TO_START = 2.0  # a worker that ends sooner would only fail again


class Siblings(NamedTuple):
    folder: Path
    number: int
    workers: int

    async def answer(self, report: Callable[[], bytes]) -> None:
        def on_connection(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write(report())
            writer.close()

        async with await asyncio.start_unix_server(on_connection, self.folder / str(self.number)):
            await asyncio.Future()

    async def ask(self) -> list[bytes]:
        others = (self._ask(number) for number in range(self.workers) if number != self.number)
        return [report for report in await asyncio.gather(*others) if report]

    async def _ask(self, number: int) -> bytes:
        with contextlib.suppress(OSError):  # it is being restarted
            async with asyncio.timeout(ANSWER_WITHIN):
                reader, writer = await asyncio.open_unix_connection(self.folder / str(number))
                with contextlib.closing(writer):
                    return await reader.read()
        return b""


def supervise(count: int, work: Callable[[Siblings], None]) -> bool:
    """Run workers until told to stop, replacing any that dies. False if one cannot start."""
    workers: dict[int, tuple[BaseProcess, float]] = {}
    stopping, failed, supervisor = False, False, os.getpid()

    def forward(number: int, _: object) -> None:
        nonlocal stopping
        stopping = stopping or number != signal.SIGHUP
        for process, _started in workers.values():
            if process.pid and os.getpid() == supervisor:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    def start(number: int) -> None:
        siblings = Siblings(Path(folder), number, count)
        process = multiprocessing.get_context("fork").Process(target=_work, args=(work, siblings))
        process.start()
        workers[number] = (process, time.monotonic())

    with tempfile.TemporaryDirectory(prefix="tidegate-") as folder:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, forward)
        for index in range(count):
            start(index)
        while workers:
            wait([process.sentinel for process, _ in workers.values()])
            for index, (process, started) in list(workers.items()):
                if process.is_alive():
                    continue
                del workers[index]
                if process.exitcode == 1 and time.monotonic() - started < FAILED_TO_START:
                    failed = True
                    forward(signal.SIGTERM, None)
                elif not stopping:
                    log.warning(
                        "worker %d ended with status %s: replacing it", index, process.exitcode
                    )
                    start(index)
    return not failed


def _work(work: Callable[[Siblings], None], siblings: Siblings) -> None:
    os.setpgrp()  # Ctrl-C reaches it once, through the supervisor
    threading.Thread(target=_stop_with_parent, args=(os.getppid(),), daemon=True).start()
    work(siblings)


def _stop_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
