"""Tests wait for what they expect, never for a fixed time."""

import asyncio
import inspect
import socket
from time import monotonic

PATIENCE = 20.0  # only a failing test spends it


async def until(condition, seconds=PATIENCE):
    """The first true value of a function, which may be async."""
    deadline = monotonic() + seconds
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert monotonic() < deadline, f"never came true: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.005)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
