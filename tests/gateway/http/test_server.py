"""The HTTP server against a client that writes exactly the bytes it is given."""

import asyncio
import contextlib
import gc
import re
import socket
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.http import server
from gateway.http.connection import MAX_FRAMING, MAX_HEADERS, MAX_LINE, Connection
from gateway.http.message import Broken
from gateway.policy.descriptors import Connections
from tests.gateway.waiting import PATIENCE, until

GET = b"GET /a HTTP/1.1\r\nHost: h\r\n"
POST = b"POST /a HTTP/1.1\r\nHost: h\r\n"
HELLO = POST + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
LAST = b"GET /last HTTP/1.1\r\nConnection: close\r\n\r\n"
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAE\r\n"


class Echo:
    """Answers with a request's path and body, and keeps the request."""

    def __init__(self):
        self.requests, self.cancelled = [], 0

    async def __call__(self, request, writer):
        self.requests.append(request)
        if request.path == "/refuse":
            writer.send(401, [], b"no")
        elif request.path == "/stream":
            writer.begin(200, [], None)
            writer.write(b"one")
            writer.end()
        elif request.path == "/bug":
            raise ZeroDivisionError
        elif request.path == "/hang":
            try:
                await asyncio.Event().wait()
            finally:
                self.cancelled += 1
        else:
            writer.invite_body()
            try:
                writer.send(200, [], request.path.encode() + await request.read_all(2**24))
            except Broken:
                writer.send(422, [], b"")


@contextlib.asynccontextmanager
async def serving():
    listener, echo = socket.create_server(("127.0.0.1", 0)), Echo()
    echo.listener = listener
    echo.connect = lambda: asyncio.open_connection(*listener.getsockname())
    async with server.serving(echo, listener, None, Connections(1000)):
        yield echo


@pytest.fixture
async def echo():
    async with serving() as echo:
        yield echo


async def talk(echo, *pieces):
    """All that comes back before the server ends the connection."""
    reader, writer = await echo.connect()
    with contextlib.closing(writer):
        for piece in pieces:
            writer.write(piece)
            await writer.drain()
            await asyncio.sleep(0)
        return await reader.read()


def answers(data):
    return re.findall(rb"HTTP/1.1 (\d+) .*?\r\n\r\n(.*?)(?=HTTP/1.1 |\Z)", data, re.DOTALL)


FRAMINGS = [
    HELLO,
    CHUNKED + b"2;note=1\r\nhe\r\n3\r\nllo\r\n0\r\nA-Trailer: 1\r\n\r\n",
    POST + H2C + b"Content-Length: 5\r\n\r\nhello",
    POST + H2C + b"Transfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n",
    b"POST http://h/%61?q HTTP/1.1\r\nEmpty:\r\nContent-Length: 5\r\n\r\nhello",
]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAMINGS), max_size=4), st.lists(st.integers(0, 500)))
async def test_requests_are_answered_in_order_however_they_are_framed_and_cut(requests, cuts):
    data, cuts = b"".join([*requests, LAST]), [0, *sorted(cuts), None]
    async with serving() as echo:
        heard = await talk(echo, *(data[a:b] for a, b in pairwise(cuts)))
    assert answers(heard) == [(b"200", b"/ahello")] * len(requests) + [(b"200", b"/last")]
    assert not any("a-trailer" in request.headers for request in echo.requests)


async def test_header_names_lose_their_case_and_repeats_are_joined(echo):
    await talk(echo, GET + b"X-A: 1 \r\nEmpty:\r\nx-a:\t2\r\nOdd: \xff\r\n\r\n", LAST)
    assert echo.requests[0].headers == {"host": "h", "x-a": "1, 2", "empty": "", "odd": "\udcff"}


async def test_a_header_that_is_merely_said_twice_keeps_its_value(echo):
    await talk(echo, GET + b"Authorization: Bearer k\r\n" * 2 + b"\r\n", LAST)
    assert echo.requests[0].headers["authorization"] == "Bearer k"


@pytest.mark.parametrize(
    ("request_", "problem"),
    [
        (b"hello\r\n\r\n", b"it is not valid HTTP"),
        (b"GET /%b HTTP/1.1\r\n\r\n" % (b"a" * MAX_LINE), b"its URL is too long"),
        (GET + b"A: a%b\r\n\r\n" % (b"a" * MAX_LINE), b"its headers are too many or too long"),
        (HELLO * 100, b"too many are pipelined"),
    ],
    ids=range(4),
)
async def test_a_rejection_names_its_cause(echo, request_, problem):
    last = answers(await talk(echo, request_))[-1]
    assert last == (b"400", b"The request was rejected: %b.\n" % problem)


@pytest.mark.parametrize(
    "request_",
    [
        b"secret, and not HTTP\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"CONNECT h:443 HTTP/1.1\r\n\r\n",
        b"GET /%b HTTP/1.1\r\n\r\n" % (b"a" * MAX_LINE),
        GET + b"secret : 1\r\n\r\n",
        GET + b"A: secret\nB: 2\r\n\r\n",
        GET + b"A: %b\r\n\r\n" % (b"a" * (MAX_LINE + 1)),
        GET + b"A: aaaa\r\nA: bbbb\r\n" * MAX_LINE + b"\r\n",
        GET + b"".join(b"A%d: 1\r\n" % n for n in range(MAX_HEADERS)) + b"\r\n",
        GET + b"Endless: " + b"a" * 2 * MAX_FRAMING,
        POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        POST + b"Content-Length: -1\r\n\r\n",
    ],
    ids=range(13),
)
async def test_what_is_not_a_request_gets_a_400_after_those_before_it_and_no_more(echo, request_):
    heard = await talk(echo, HELLO + request_ + HELLO)
    assert [status for status, _ in answers(heard)] == [b"200", b"400"]
    assert (len(echo.requests), b"secret" in heard) == (1, False)


async def test_headers_right_at_their_limits_pass(echo):
    lines = b"".join(b"A%d: %b\r\n" % (n, b"a" * (MAX_LINE - 8)) for n in range(MAX_HEADERS - 1))
    assert answers(await talk(echo, GET + lines + b"\r\n", LAST))[0] == (b"200", b"/a")


@pytest.mark.parametrize(
    "rest", [b"2\r\nhe\r\nzz\r\n", b"0\r\nEndless: " + b"a" * 2 * MAX_FRAMING], ids=range(2)
)
async def test_a_garbled_body_is_broken_and_ends_its_connection(echo, rest):
    assert answers(await talk(echo, CHUNKED, rest, HELLO)) == [(b"422", b"")]


async def test_only_so_many_requests_may_stand_in_line(echo):
    statuses = [status for status, _ in answers(await talk(echo, HELLO * 100))]
    assert statuses == [b"200"] * server.MAX_PIPELINED + [b"400"]


async def test_a_client_that_sends_all_before_it_reads_still_gets_its_refusal(echo):
    size = 2**24
    heard = await talk(
        echo, b"POST /refuse HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % size, b"a" * size
    )
    assert (answers(heard), b"Connection: close" in heard) == ([(b"401", b"no")], True)


async def test_a_refused_body_is_not_taken_for_the_next_request(echo):
    refused = b"POST /refuse HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(HELLO)
    assert answers(await talk(echo, refused + HELLO + LAST)) == [
        (b"401", b"no"),
        (b"200", b"/last"),
    ]


async def test_a_body_is_invited_only_when_it_is_wanted(echo):
    expecting = b" HTTP/1.1\r\nExpect: 100-Continue\r\nContent-Length: 1\r\n\r\n"
    assert answers(await talk(echo, b"POST /refuse" + expecting)) == [(b"401", b"no")]
    reader, writer = await echo.connect()
    with contextlib.closing(writer):
        writer.write(b"POST /a" + expecting)
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"


async def test_head_gets_no_body(echo):
    heard = await talk(echo, b"HEAD /a HTTP/1.1\r\n\r\n", LAST)
    assert answers(heard) == [(b"200", b""), (b"200", b"/last")]


async def test_a_stream_is_chunked_unless_the_client_is_too_old_for_that(echo):
    modern = await talk(echo, b"GET /stream HTTP/1.1\r\n\r\n", LAST)
    assert answers(modern)[0] == (b"200", b"3\r\none\r\n0\r\n\r\n")
    old = await talk(echo, b"GET /stream HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    assert (answers(old), b"chunked" in old) == ([(b"200", b"one")], False)


async def test_an_old_client_keeps_its_connection_only_if_it_asks_to(echo):
    heard = await talk(
        echo, b"GET /a HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n", b"GET /b HTTP/1.0\r\n\r\n"
    )
    assert answers(heard) == [(b"200", b"/a"), (b"200", b"/b")]
    assert re.findall(rb"Connection: (\S+)", heard) == [b"keep-alive", b"close"]


async def test_a_handler_that_fails_is_logged(echo, caplog):
    assert await talk(echo, b"GET /bug HTTP/1.1\r\n\r\n") == b""
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


async def test_an_answer_that_is_written_but_not_yet_taken_outlives_the_listener(monkeypatch):
    """It is too small to pause its writer, and too large for the sockets' buffers."""
    monkeypatch.setattr(server, "LAST_WORDS", PATIENCE)
    loop, body = asyncio.get_running_loop(), b"a" * 50_000

    async def read_late(client):
        await until(lambda: echo.listener.fileno() == -1)
        heard = b""
        while data := await loop.sock_recv(client, 4096):
            heard += data
        return heard

    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.setblocking(False)
        async with serving() as echo:
            echo.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
            await loop.sock_connect(client, echo.listener.getsockname())
            await loop.sock_sendall(client, POST + b"Content-Length: 50000\r\n\r\n" + body)
            await until(lambda: echo.requests and echo.requests[0].exhausted)
            reading = asyncio.create_task(read_late(client))
        assert answers(await reading) == [(b"200", b"/a" + body)]


async def test_a_handler_is_cancelled_when_its_client_leaves_or_the_server_closes(monkeypatch):
    monkeypatch.setattr(server, "LAST_WORDS", 0.01)
    async with serving() as echo:
        clients = [await echo.connect() for _ in range(3)]
        for _, writer in clients[:2]:
            writer.write(b"GET /hang HTTP/1.1\r\n\r\n")
        await until(lambda: len(echo.requests) == 2)
        clients[0][1].close()
        await until(lambda: echo.cancelled == 1)
    assert echo.cancelled == 2
    for reader, writer in clients[1:]:
        with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
            assert await reader.read() == b""


async def test_a_slow_answer_is_not_taken_for_an_idle_connection(echo, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE", 0.5)
    _, busy = await echo.connect()
    with contextlib.closing(busy):
        busy.write(b"GET /hang HTTP/1.1\r\n\r\n")
        assert await talk(echo) == b""
        assert (len(echo.requests), echo.cancelled) == (1, 0)


async def test_connections_are_freed_without_the_cycle_collector(echo):
    def connections():
        return sum(isinstance(thing, Connection) for thing in gc.get_objects())

    gc.disable()
    try:
        before = connections()
        for last in (LAST, b"not HTTP\r\n\r\n") * 5:
            await talk(echo, HELLO, last)
            (await echo.connect())[1].close()
        await until(lambda: connections() <= before)
    finally:
        gc.enable()
