"""From a policy to running processes."""

import contextlib
import gc
import logging
import resource
from pathlib import Path

import uvloop

from gateway.config.schema import Policy
from gateway.server import Server, Sockets, bind
from gateway.workers import Siblings, supervise


def launch(policy: Policy, path: Path | None, workers: int) -> bool:
    """Serve until told to stop. False if a worker could not start."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # every stream takes two descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**20), most))
    # A call allocates many short-lived objects and few cycles: collect rarely, and skip start-up's.
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
    sockets = bind(policy, workers)

    async def serve(listeners: Sockets, siblings: Siblings | None) -> None:
        await Server(policy, path, siblings).serve(listeners)

    if workers == 1:
        uvloop.run(serve(sockets[0], None))
        return True

    def work(siblings: Siblings) -> None:
        uvloop.run(serve(sockets[siblings.number], siblings))

    return supervise(sockets, work)
