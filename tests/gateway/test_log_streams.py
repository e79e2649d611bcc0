"""Standard output and error that nobody reads, or that are closed, cost log lines and no more."""

import asyncio
import contextlib
import os
import signal

import pytest

from gateway.telemetry import log_stream
from tests.gateway.fleet.support import Process
from tests.gateway.harness import pool
from tests.gateway.waiting import until


@contextlib.contextmanager
def full_pipe():
    read_end, write_end = os.pipe()
    with os.fdopen(read_end, "rb"), os.fdopen(write_end, "wb", buffering=0) as pipe:
        os.set_blocking(write_end, False)
        while pipe.write(bytes(4096)):
            pass
        os.set_blocking(write_end, True)
        yield pipe


async def serves_and_exits(gateway, *, dropped=0):
    await gateway.answering()
    gateway.process.send_signal(signal.SIGHUP)  # which writes to standard error
    await until(lambda: gateway.metric("reloads_total"))
    answers = await asyncio.gather(*(gateway.chat() for _ in range(20)))
    assert {answer.status for answer in answers} == {200}

    async def counted():
        return await gateway.metric("log_lines_dropped_total") >= dropped

    await until(counted)
    gateway.process.terminate()
    assert await gateway.ended() == 0


async def test_a_pipe_that_nobody_reads(tmp_path, engine):
    with full_pipe() as pipe:
        async with Process(tmp_path, {"pools": {"m": pool(engine)}}, stdout=pipe) as gateway:
            await serves_and_exits(gateway)


async def test_a_pipe_whose_reader_has_left(tmp_path, engine):
    with full_pipe() as pipe:
        gateway = Process(tmp_path, {"pools": {"m": pool(engine)}}, stdout=pipe)
    async with gateway:
        await serves_and_exits(gateway, dropped=22)


@pytest.mark.parametrize("closing", ["exec >&-", "exec <&- >&- 2>&-"])
async def test_closed_streams(tmp_path, engine, closing):
    async with Process(tmp_path, {"pools": {"m": pool(engine)}}, before=closing) as gateway:
        await serves_and_exits(gateway, dropped=20)


async def test_lines_beyond_the_buffer_are_dropped_and_counted(gateway, engine, monkeypatch):
    monkeypatch.setattr(log_stream, "MAX_PENDING", 0)
    gw = await gateway(engine, access_log=True)
    before = await gw.metric("log_lines_dropped_total")
    assert (await gw.chat()).status == 200
    assert await gw.metric("log_lines_dropped_total") == before + 1
