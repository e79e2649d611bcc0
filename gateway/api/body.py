"""Receiving and inflating a request's body, within its limit and the budget for bytes."""

import asyncio
import contextlib
import io
import zlib
from collections.abc import Iterator
from compression import zstd

from gateway.config.schema import Limits, Policy
from gateway.http.message import Broken, Request
from gateway.http.writer import Writer
from gateway.policy.budget import Hold
from gateway.policy.reasons import Reason, Refused

STEP = 2**18  # bytes that are inflated in one turn of the event loop
SMALL = 2**15  # a body that inflates to less does not wait for its turn
ZSTD_WINDOW_LOG = 23  # 8 MiB, the most that HTTP's zstd coding may ask for (RFC 9659)


def check_size(size: int, limits: Limits) -> None:
    if size > limits.body:
        raise Refused.because(Reason.BODY_TOO_LARGE, f"limits.body={limits.body}")


async def receive(request: Request, writer: Writer, policy: Policy, *holds: Hold) -> bytes:
    """A declared length is held from the start, so that a refusal comes before the upload."""

    def hold(size: int) -> None:
        check_size(size, policy.limits)
        for each in holds:
            each.require(size)

    digits = request.headers.get("content-length", "").lstrip("0")  # int() counts zeros too
    hold(declared := int(digits or 0))
    writer.invite_body()
    try:
        with io.BytesIO() as body:
            async with asyncio.timeout(policy.timeouts.upload):
                while True:
                    body.write(request.take())
                    hold(max(body.tell(), declared))
                    if request.complete:
                        return body.getvalue()
                    await request.news()
    except TimeoutError:
        limit = f"timeouts.upload={policy.timeouts.upload:g}s"
        raise Refused.because(Reason.UPLOAD_TIMEOUT, limit) from None
    except Broken:
        raise Refused.because(Reason.INVALID_REQUEST, "the body's chunks are garbled") from None


def inflate_small(body: bytes, encoding: str) -> bytes | None:
    """None unless it is `SMALL`."""
    if len(body) > SMALL:
        return None
    pieces = _pieces(body, encoding, SMALL)
    first = next(pieces, b"")
    return first + b"".join(pieces) if len(first) < SMALL else None


async def inflate(body: bytes, encoding: str, limits: Limits, hold: Hold) -> bytes:
    window = 2**ZSTD_WINDOW_LOG if encoding == "zstd" else 0
    with io.BytesIO() as inflated:
        for piece in _pieces(body, encoding, STEP):
            inflated.write(piece)
            check_size(inflated.tell(), limits)
            hold.require(len(body) + window + inflated.tell())
            await asyncio.sleep(0)
        return inflated.getvalue()


def _pieces(body: bytes, encoding: str, step: int) -> Iterator[bytes]:
    """Each takes at most `step` bytes of input, and has at most as many."""
    inflater = (
        zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: ZSTD_WINDOW_LOG})
        if encoding == "zstd"
        else zlib.decompressobj(32 + zlib.MAX_WBITS)  # 32: with a gzip or a zlib header
    )
    read, more = 0, False
    with contextlib.suppress(zlib.error, zstd.ZstdError):
        while not inflater.eof and (more or read < len(body)):
            if more:
                data = getattr(inflater, "unconsumed_tail", b"")  # zstd keeps its own
            else:
                data, read = body[read : read + step], read + step
            piece = inflater.decompress(data, step)
            more = len(piece) == step
            yield piece
    if not inflater.eof or inflater.unused_data or read < len(body):
        problem = "Content-Encoding: one gzip, deflate or zstd stream"
        raise Refused.because(Reason.INVALID_REQUEST, problem)
