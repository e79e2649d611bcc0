"""From a policy to running processes."""

import contextlib
import gc
import logging
import resource
from collections.abc import Callable
from pathlib import Path

import uvloop

from gateway.config.schema import Policy
from gateway.last_good import LastGood
from gateway.server import Server, Sockets, bind
from gateway.telemetry.log_stream import STDERR, StderrHandler, hold_closed_streams
from gateway.workers import Siblings, supervise


def launch(policy: Policy, path: Path | None, workers: int) -> bool:
    """Serve until told to stop. False if a worker could not start."""
    hold_closed_streams()
    line = "%(asctime)s %(levelname)s %(message)s"
    logging.basicConfig(level=logging.INFO, format=line, handlers=[StderrHandler()])
    logging.captureWarnings(True)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # every stream takes two descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**20), most))
    # A call allocates many short-lived objects and few cycles: collect rarely, and skip start-up's.
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
    sockets = bind(policy, workers)
    if workers == 1:
        _serve(sockets[0], lambda: Server(policy, path))
        return True
    shared = LastGood(policy)

    def work(siblings: Siblings) -> None:
        _serve(sockets[siblings.number], lambda: Server(shared.load(), path, siblings, shared))

    try:
        return supervise(sockets, work)
    finally:
        STDERR.flush()


def _serve(sockets: Sockets, new_server: Callable[[], Server]) -> None:
    async def main() -> None:
        await new_server().serve(sockets)

    try:
        uvloop.run(main())
    finally:
        STDERR.flush()
