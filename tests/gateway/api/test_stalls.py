"""A client that stops reading an unstreamed reply does not keep its connection for ever."""

import contextlib
import json
import socket

import pytest

from gateway import server
from tests.gateway.engine import answers
from tests.gateway.harness import CHAT, chat
from tests.gateway.waiting import until


@contextlib.contextmanager
def never_reading(gw):
    """With buffers as small as they start out on a real network."""
    gw._sockets.clients.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    body = json.dumps(chat())
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", gw.port))
        client.sendall((head + body).encode())
        yield client


def is_reset(client):
    """The gateway's end is gone, which shows once the client sends something."""
    try:
        client.send(b"\r\n")
    except ConnectionError:
        return True
    return False


async def test_a_body_that_fills_the_buffers_is_bound_by_the_write_timeout(gateway, engine):
    engine.script = answers(200, {"text": "a" * 200_000})
    gw = await gateway(engine, timeouts={"write": "50ms"})
    with never_reading(gw):
        await until(lambda: gw.records)
    assert gw.records[0].reason == "slow_reader"


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="it needs Linux")
async def test_last_bytes_that_are_never_taken_do_not_hold_a_connection(
    gateway, engine, monkeypatch
):
    monkeypatch.setattr(server, "KEEP_ALIVE", 0.5)
    engine.script = answers(200, {"text": "a" * 40_000})
    gw = await gateway(engine)
    with never_reading(gw) as client:
        await until(lambda: is_reset(client))
