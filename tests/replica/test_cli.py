import asyncio
import signal
import socket

import aiohttp
import pytest

from replica.script import directive, reply
from tests.replica.support import COMPLETIONS, events, process, spawn, user

SIM = ("--model", "sim", "--step-ms", "0", "--decode-ms", "0", "--prefill-rate", "0")
PROMPT = directive(12)


async def test_sim_needs_no_extra_and_sigterm_finishes_accepted_work():
    async with process(*SIM, without=("torch", "numpy")) as (child, sim):
        await sim.fault("hang")
        stream = await sim.post(COMPLETIONS, prompt=PROMPT, stream=True)
        child.terminate()
        while await sim.status("/ready") == 200:
            await asyncio.sleep(0.01)
        assert await sim.status("/health") == 200
        assert (await sim.post(COMPLETIONS, prompt=PROMPT)).status == 503
        await sim.fault("none")
        *chunks, done = await events(stream)
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == reply(PROMPT)
        assert (done, await child.wait()) == ("[DONE]", 0)


@pytest.mark.parametrize(("how", "drain"), [(signal.SIGTERM, "0"), (signal.SIGINT, "600")])
async def test_work_that_cannot_be_finished_ends_in_an_error(how, drain):
    async with process(*SIM, "--drain-seconds", drain) as (child, sim):
        await sim.fault("hang")
        stream = await sim.post(COMPLETIONS, prompt=PROMPT, stream=True)
        child.send_signal(how)
        assert "shut down" in (await events(stream))[0]["error"]["message"]
        assert await child.wait() == 0


async def test_crash_exits_at_once():
    async with process(*SIM) as (child, sim):
        with pytest.raises(aiohttp.ClientConnectionError):
            await sim.fault("crash")
        assert await child.wait() == 1


async def test_options_override_the_gpu_models_defaults():
    options = "--model=sim-gpu", "--speedup=1000", "--tokens-per-step=4", "--max-seqs=1"
    async with process(*options) as (_, sim):
        prompt = "a" * 100_000 + PROMPT
        *chunks, _ = await events(await sim.post(COMPLETIONS, prompt=prompt, n=2, stream=True))
        assert [len(chunk["choices"][0]["text"]) for chunk in chunks] == [1, 4, 4, 3] * 2
        assert (await sim.metrics())["kv_cache_capacity_tokens"] == 300_000


async def test_a_speedup_that_no_machine_can_reach_shows_as_slip():
    async with process("--model=sim", "--speedup=1e12") as (_, sim):
        for _ in range(2):  # it is counted when the next step begins
            await sim.complete("a", max_tokens=20_000)
        assert (await sim.metrics())["schedule_slip_seconds_total"] > 0


async def test_a_replica_that_was_given_a_name_serves_no_other():
    async with process(*SIM, "--served-model-name=tide") as (_, sim):
        assert await sim.complete(PROMPT, model="tide") == await sim.complete(PROMPT)
        response = await sim.post(COMPLETIONS, prompt=PROMPT, model="sim")
        error = (await response.json())["error"]
        assert (response.status, error["type"], error["param"]) == (404, "NotFoundError", "model")


async def test_the_default_model_is_tinygpt_which_has_no_faults():
    async with process() as (_, tinygpt):
        assert len(await tinygpt.chat(user("Hello"), max_tokens=5)) == 5
        assert (await tinygpt.post("/sim/fault", fault="crash")).status == 404


async def refusal(*arguments, without=()):
    child = await spawn(*arguments, without=without)
    _, errors = await child.communicate()
    assert child.returncode == 1
    (line,) = errors.decode().splitlines()
    return line


async def test_it_refuses_to_start_if_a_full_length_request_cannot_fit():
    assert "--kv-blocks" in await refusal(*SIM, "--kv-blocks", "2", "--max-context", "33")


async def test_it_names_the_extra_when_torch_is_missing():
    assert "tidegate[replica]" in await refusal(without=("torch",))


async def test_it_says_when_its_port_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in await refusal(*SIM, "--port", str(taken.getsockname()[1]))
