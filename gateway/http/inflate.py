"""A compressed reply, inflated in steps so small that a bomb stalls nothing."""

import asyncio
import zlib
from collections.abc import Callable

from gateway.http.message import Broken, Message

ENCODINGS = ("gzip", "x-gzip", "deflate")
STEP = 2**15


class Inflated:
    """Reads as the message that it wraps does."""

    def __init__(self, message: Message) -> None:
        self._message = message
        self._inflater = _inflater()
        self._input = b""
        self._more = False  # output may be left in the inflater

    @property
    def exhausted(self) -> bool:
        return self._message.exhausted and self._inflater.eof and not self._input

    async def pour(self, sink: Callable[[bytes], bool]) -> None:
        while not self.exhausted and sink(await self._step()):
            pass

    async def read_all(self, limit: int, expect: Callable[[int], None]) -> bytes | None:
        body = bytearray()
        while not self.exhausted and len(body) <= limit:
            body += await self._step()
            expect(len(body))
        return bytes(body) if len(body) <= limit else None

    async def _step(self) -> bytes:
        await asyncio.sleep(0)
        self._input = self._input or self._message.take()
        if not (self._input or self._more):
            if not self._message.complete:
                await self._message.news()
            elif not self._inflater.eof:
                raise Broken("the compressed reply was cut short")
            return b""
        if self._inflater.eof:  # gzip streams may follow each other
            self._inflater = _inflater()
        try:
            data = self._inflater.decompress(self._input, STEP)
        except zlib.error:
            raise Broken("the reply cannot be inflated") from None
        inflater = self._inflater
        self._input = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        self._more = len(data) == STEP and not inflater.eof
        return data


def _inflater() -> zlib._Decompress:
    return zlib.decompressobj(32 + zlib.MAX_WBITS)  # 32: with a gzip or a zlib header
