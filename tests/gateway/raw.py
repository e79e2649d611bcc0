"""Clients that misbehave as no HTTP library would."""

import asyncio
import contextlib
import json
import socket

from tests.gateway.harness import CHAT, chat

PLAIN = {"Content-Type": "application/json", "Accept": "*/*"}


@contextlib.contextmanager
def sending(url, data=b""):
    """A connection that sends so much, and reads nothing. Its buffer is small."""
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        client.sendall(data)
        client.setblocking(False)
        yield client


def head(length, headers, path=CHAT):
    fields = {"Host": "a", "Content-Length": length} | PLAIN | headers
    lines = [f"{name}: {value}" for name, value in fields.items()]
    return "\r\n".join([f"POST {path} HTTP/1.1", *lines, "", ""]).encode()


def never_reading(gateway, headers, **fields):
    body = json.dumps(chat(**fields)).encode()
    return sending(gateway.url, head(len(body), headers) + body)


async def answered(client):
    """The beginning of its answer."""
    return await asyncio.get_running_loop().sock_recv(client, 1024)
