"""What both ends of a connection do alike: turn the bytes that arrive into messages."""

import asyncio
from abc import ABC, abstractmethod
from typing import cast

from httptools import HttpParserError, HttpParserUpgrade

from gateway.http.message import Broken, Message
from gateway.wire.headers import Fields

MAX_HEADERS = 128
MAX_LINE = 8190  # as in most servers, so that what is accepted here an engine accepts too
MAX_FRAMING = MAX_HEADERS * MAX_LINE  # the parser hoards a line until it ends

_HEADERS = "its headers are too many or too long"


class Connection(asyncio.Protocol, ABC):
    """The `on_` methods are the parser's callbacks. One that raises has the input rejected."""

    _incoming: Message

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._headers: Fields = {}
        self._body: list[bytes] = []
        self._framing = 0  # bytes since the last body, or the last message's end
        self.on_body = self._body.append

    @abstractmethod
    def _parse(self, data: bytes) -> None: ...

    @abstractmethod
    def _reject(self, problem: str) -> None:
        """Nothing more that arrives can be trusted."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._framing += len(data)
        problem = ""
        try:
            self._parse(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            ours = isinstance(error.__context__, Broken)  # raised by a callback
            problem = str(error.__context__) if ours else "it is not valid HTTP"
        if self._body:
            self._pass_on()
        if problem or self._framing > MAX_FRAMING:
            self._reject(problem or _HEADERS)

    def on_header(self, raw_name: bytes, raw_value: bytes) -> None:
        headers, name = self._headers, raw_name.decode().lower()
        value = raw_value.rstrip().decode("utf-8", "surrogateescape")
        if headers.setdefault(name, value) != value:  # a key that is sent twice is still that key
            headers[name] = value = f"{headers[name]}, {value}"
        if len(headers) > MAX_HEADERS or len(value) > MAX_LINE or len(name) > MAX_LINE:
            raise Broken(_HEADERS)

    def on_message_complete(self) -> None:
        if self._body:
            self._pass_on()
        self._headers, self._framing = {}, 0  # trailers are dropped
        self._incoming.end()

    def _pass_on(self) -> None:
        """All that one read has brought, in one piece."""
        data, self._framing = b"".join(self._body), 0
        self._body.clear()
        self._incoming.feed(data)
