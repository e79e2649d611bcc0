"""One writer, and readers that come, go and lag."""

import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.calls.output import Output, Reader, Reply
from gateway.policy.account import Priority
from gateway.policy.budget import Budget, Hold
from gateway.policy.reasons import Reason, Refusal

STREAM = Reply(200, [], None)


def new_output():
    budget = Budget(Reason.MEMORY_FULL, "limits.memory", print)
    budget.limit = 2**20
    return Output(100, Hold(budget, (Priority.NORMAL, "tenant")))


async def read_whole(reader, stalls):
    """As the relay does, to a client that is full after the writes numbered in `stalls`."""
    got = []
    await reader.reply()
    while not reader.complete:
        await reader.pour(lambda data: got.append(data) or len(got) not in stalls)
        await asyncio.sleep(0)
    return b"".join(got)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.binary(min_size=1, max_size=4), st.booleans()), max_size=12),
    st.lists(st.sets(st.integers(1, 12)), min_size=1, max_size=3),
    st.booleans(),
)
async def test_every_reader_gets_every_byte_once(writes, clients, retained):
    output = new_output()
    output.retained = retained
    readers = [asyncio.create_task(read_whole(Reader(output), stalls)) for stalls in clients]
    output.begin(STREAM)
    for data, pause in writes:
        output.write(data)
        if pause:
            await asyncio.sleep(0)
    output.end()
    whole = b"".join(data for data, _ in writes)
    assert await asyncio.gather(*readers) == [whole] * len(clients)
    assert not retained or output.content() == whole


async def test_output_that_nobody_has_heard_is_whole_for_whoever_adopts_it():
    output = new_output()
    timed_out = Reader(output)
    timed_out.fail(Refusal(Reason.CLIENT_TIMEOUT))
    output.begin(STREAM)
    output.write(b"first")
    timed_out.close()
    output.end()
    assert await read_whole(Reader(output), ()) == b"first"
