"""The HTTP client against a server that writes exactly the bytes it is given."""

import asyncio
import contextlib
import gc
import socket

import pytest

from gateway.http.client import Client, Unreachable
from gateway.http.connection import MAX_FRAMING, Connection
from gateway.http.message import Broken
from tests.gateway.waiting import until

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
CLOSE = None


@contextlib.asynccontextmanager
async def replying(*replies, step=None):
    """Answers requests in turn. A reply is bytes, or a tuple of bytes and CLOSE."""
    replies, connections = list(replies), []

    async def serve(reader, writer):
        connections.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                data, *closes = reply if isinstance(reply := replies.pop(0), tuple) else (reply,)
                for start in range(0, len(data), step or len(data) or 1):
                    writer.write(data[start : start + (step or len(data))])
                    await asyncio.sleep(0)
                if closes:
                    break
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        client = Client(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        yield client, connections
        client.close()


async def fetch(client, method="GET"):
    response = await client.request(method, "/", [], b"")
    try:
        return response.status, await response.read_all(2**24)
    finally:
        client.release(response)


@pytest.mark.parametrize("step", [None, 1, 7])
@pytest.mark.parametrize(
    "reply",
    [
        HELLO,
        CHUNKED + b"2\r\nhe\r\n3\r\nllo\r\n0\r\nA-Trailer: 1\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + HELLO,
        (b"HTTP/1.0 200 OK\r\n\r\nhello", CLOSE),
        (OK + b"Connection: close\r\nContent-Length: 5\r\n\r\nhello", CLOSE),
    ],
)
async def test_every_framing_gives_the_same_body_twice_running(reply, step):
    async with replying(reply, reply, step=step) as (client, connections):
        assert [await fetch(client, "POST") for _ in range(2)] == [(200, b"hello")] * 2
        assert len(connections) == (2 if isinstance(reply, tuple) else 1)


@pytest.mark.parametrize(
    "reply",
    [
        (b"", CLOSE),
        (HELLO[:-1], CLOSE),
        (CHUNKED + b"2\r\nhe\r\n", CLOSE),
        CHUNKED + b"2\r\nhe\r\nsecret\r\n",
        b"secret, and not HTTP\r\n\r\n",
        OK + b"Long: " + b"a" * 2 * MAX_FRAMING,
    ],
    ids=range(6),
)
async def test_a_reply_that_is_not_whole_is_broken_and_is_not_quoted(reply):
    async with replying(reply) as (client, _):
        with pytest.raises(Broken) as raised:
            await fetch(client)
        assert "secret" not in str(raised.value)


async def test_a_reply_that_broke_before_it_was_read_is_broken():
    async with replying((HELLO[:-1], CLOSE)) as (client, _):
        response = await client.request("POST", "/", [], b"")
        await until(lambda: not response.connection.reusable)
        with pytest.raises(Broken):
            await response.read_all(100)


async def test_a_reply_that_nobody_asked_for_never_reaches_the_next_caller():
    async with replying(HELLO + HELLO.replace(b"hello", b"other"), HELLO) as (client, _):
        assert [await fetch(client) for _ in range(2)] == [(200, b"hello")] * 2


async def test_a_connection_with_an_unread_reply_is_not_used_again():
    async with replying(CHUNKED + b"2\r\nhe\r\n", HELLO) as (client, connections):
        client.release(await client.request("POST", "/", [], b""))
        assert (await fetch(client), len(connections)) == ((200, b"hello"), 2)


async def test_only_a_get_is_repeated_when_a_kept_connection_turns_out_closed():
    async with replying(HELLO, (b"", CLOSE), HELLO, (b"", CLOSE)) as (client, _):
        assert [await fetch(client) for _ in range(2)] == [(200, b"hello")] * 2
        with pytest.raises(Broken):
            await fetch(client, "POST")


async def test_a_body_far_longer_than_the_read_ahead_arrives_whole():
    body = bytes(range(256)) * 2**14
    async with replying(OK + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)) as (client, _):
        assert await fetch(client) == (200, body)


async def test_a_closed_port_is_unreachable():
    async with replying() as (client, _):
        pass
    with pytest.raises(Unreachable):
        await fetch(client)


async def test_refused_connections_are_freed_without_the_cycle_collector():
    def connections():
        return sum(isinstance(thing, Connection) for thing in gc.get_objects())

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        client = Client(f"http://127.0.0.1:{deaf.getsockname()[1]}")
        gc.disable()
        try:
            before = connections()
            for _ in range(20):
                with contextlib.suppress(Unreachable):
                    await fetch(client)
            assert connections() <= before + 2
        finally:
            gc.enable()
