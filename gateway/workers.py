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
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

ANSWER_WITHIN = 5.0
RESTART_PAUSE = 0.2  # so that a worker which cannot start does not take a core to fail
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_FORK = multiprocessing.get_context("fork")

type Listeners = Sequence[Sequence[socket.socket]]
"""By worker."""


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


def supervise(listeners: Listeners, work: Callable[[Siblings], None]) -> bool:
    """Run workers until told to stop, replacing any that dies. False if they cannot start.

    A dead worker's sockets stay open here, so that its next connections wait for its replacement.
    """
    workers: dict[int, BaseProcess] = {}
    stopping = failed = False

    def forward(number: int, _: object) -> None:
        nonlocal stopping
        if number != signal.SIGHUP:
            stopping = True
            _close(listeners)
        for process in workers.values():
            with contextlib.suppress(ProcessLookupError):
                if process.pid and process.exitcode is None:
                    os.kill(process.pid, number)

    def start(number: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # until it is there to be told
        if not stopping:
            arguments = (work, Siblings(folder, number, len(listeners)), listeners, os.getpid())
            workers[number] = process = _FORK.Process(target=_work, args=arguments)
            process.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    with tempfile.TemporaryDirectory(prefix="tidegate-") as name:
        folder = Path(name)
        for forwarded in SIGNALS:
            signal.signal(forwarded, forward)
        for number in range(len(listeners)):
            start(number)
        while workers:
            ended = wait([process.sentinel for process in workers.values()])
            for number in [n for n, process in workers.items() if process.sentinel in ended]:
                process = workers.pop(number)
                process.join()
                if process.exitcode == 1 and not any(folder.iterdir()):  # none has ever served
                    failed = True
                    if not stopping:
                        forward(signal.SIGTERM, None)
                elif not stopping:
                    log.warning("replacing worker %d: status %s", number, process.exitcode)
                    time.sleep(RESTART_PAUSE)
                    start(number)
    return not failed


def _work(
    work: Callable[[Siblings], None], siblings: Siblings, listeners: Listeners, parent: int
) -> None:
    os.setpgrp()  # Ctrl-C reaches it once, through the supervisor
    for number in SIGNALS:  # until it serves
        signal.signal(number, signal.SIG_IGN if number == signal.SIGHUP else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    _close([sockets for number, sockets in enumerate(listeners) if number != siblings.number])
    threading.Thread(target=_stop_with_parent, args=(parent,), daemon=True).start()
    work(siblings)


def _close(listeners: Listeners) -> None:
    """The kernel hands connections to a socket for as long as any process has it open."""
    for sockets in listeners:
        for listener in sockets:
            listener.close()


def _stop_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
