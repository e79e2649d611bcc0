"""Standard output and error, written from a thread: a log that nobody reads must not stall calls.

A line that does not fit the buffer, or that the stream will not take, is dropped and counted.
"""

import logging
import os
import select
import signal
import threading
from collections import deque
from time import monotonic, sleep

FLUSH_EVERY = 0.1
MAX_PENDING = 16 * 2**20  # bytes
LAST_LINES = 1.0  # seconds that a blocked stream can add to an exit
ATOMIC = select.PIPE_BUF  # a pipe takes this much whole, so that workers' lines do not interleave


class LogStream:
    """Each counter is written by one side only, the callers or the thread, so none needs a lock."""

    _started: bool

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    @property
    def dropped(self) -> int:
        return self._overflowed + self._rejected

    def add(self, line: bytes) -> None:
        if self._bytes_in - self._bytes_out >= MAX_PENDING:
            self._overflowed += 1
            return
        self._bytes_in += len(line)
        self._lines.append(line)
        if not self._started:
            threading.Thread(target=self._run, daemon=True).start()
            self._started = True

    def flush(self) -> None:
        """Blocks until all is written, for at most `LAST_LINES`."""
        deadline = monotonic() + LAST_LINES
        while self._bytes_out < self._bytes_in and monotonic() < deadline:
            self._hurry.set()
            sleep(0.002)

    def _reset(self) -> None:
        self._lines: deque[bytes] = deque()
        self._bytes_in = self._bytes_out = self._overflowed = self._rejected = 0
        self._hurry = threading.Event()
        self._started = False

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # the main thread's
        lines = self._lines
        while True:
            self._hurry.wait(FLUSH_EVERY)
            self._hurry.clear()
            batch = b"".join([lines.popleft() for _ in range(len(lines))])
            start = 0
            while start < len(batch):
                end = batch.rfind(b"\n", start, start + ATOMIC) + 1 or batch.index(b"\n", start) + 1
                self._write(batch[start:end])
                self._bytes_out += end - start
                start = end

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # whoever opened the stream made it non-blocking
                sleep(FLUSH_EVERY / 10)
            except OSError:
                self._rejected += data.count(b"\n")
                return


STDOUT, STDERR = LogStream(1), LogStream(2)


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        STDERR.add(f"{self.format(record)}\n".encode(errors="backslashreplace"))


def hold_closed_streams() -> None:
    """The next socket would get a closed stream's number, and its peer would get the log."""
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass  # read-only, so that lines still fail and are counted
    os.close(descriptor)
