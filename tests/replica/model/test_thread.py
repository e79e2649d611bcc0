import asyncio
import subprocess
import sys
import threading

import pytest

from replica.model.thread import StepThread


async def test_work_runs_where_setup_did_and_an_error_does_not_end_the_thread():
    set_up = []
    thread = StepThread(lambda: set_up.append(threading.get_ident()))
    with pytest.raises(ZeroDivisionError):
        await thread.call(lambda: 1 / 0)
    assert [await thread.call(threading.get_ident)] == set_up != [threading.get_ident()]


async def test_a_cancelled_call_is_dropped_quietly():
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    thread = StepThread(lambda: None)
    thread.call(lambda: 1).cancel()
    assert (await thread.call(lambda: 2), errors) == (2, [])


def test_the_process_waits_for_a_step_that_outlives_its_loop():
    program = """
import asyncio, atexit, threading
from replica.model.thread import StepThread
thread, exiting = StepThread(lambda: None), threading.Event()
atexit.register(exiting.set)
async def main():
    thread.call(lambda: exiting.wait() and print("finished"))
asyncio.run(main())
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "finished\n", "")
