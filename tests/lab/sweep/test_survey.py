import asyncio
import json
import subprocess

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from lab.errors import LabError
from lab.fleet.processes import Processes, module, url_of
from lab.fleet.replicas import start_replicas
from lab.load.prompts import Prompts
from lab.sweep.probe import Probe, Size
from lab.sweep.survey import Finding, Survey
from lab.sweep.walls import explore
from tests.lab.commands import NOBODY, lab
from tests.lab.load.test_replies import delta, stream
from tests.lab.sweep import test_walls


@pytest.fixture
async def engine(tmp_path):
    """KV for 1,024 tokens."""
    options = ["--model=sim", "--kv-blocks=64", "--step-ms=1", "--decode-ms=0"]
    async with Processes(tmp_path) as processes:
        [replica] = await start_replicas(processes, [options])
        yield replica.url


async def test_the_memory_wall_is_where_kv_runs_out(engine):
    probe = await Probe.connect(engine, None, "", seconds=0)
    assert probe.prompts == Prompts("lab", scripted=False, bytes_per_token=1)
    # A call ends at 253 tokens, so four always fit. It averages 153, so twelve never do.
    fits, overflows = [await probe.step(Size(50, 200), calls) for calls in (4, 12)]
    assert (fits.preemptions, fits.failures) == (0, 0)
    assert overflows.preemptions > 0


async def test_a_sweep_gives_a_cost_and_a_policy_that_passes_the_check(engine, tmp_path):
    args = ["--shape=20x10", "--shape=5000x10", "--seconds=0", "--max-concurrency=2"]
    args += ["--ttft=1m", "--tpot=1m", "--cost-per-hour=3.6", "--out=."]
    done = await asyncio.to_thread(lab, tmp_path, "sweep", f"{engine}/v1", *args)
    assert "5000x10: calls failed at a concurrency of 1: HTTP 400" in done.stdout
    small, large = json.loads((tmp_path / "results.json").read_text())["findings"]
    assert small["cost_per_million_output_tokens"] == pytest.approx(
        1000 / small["output_tokens_per_s"]
    )
    assert large["envelope"]["capacity"] is None
    assert subprocess.run(module("gateway", "check", tmp_path / "policy.yaml")).returncode == 0


@pytest.mark.parametrize(("ceiling", "cap"), [(64, 23), (16, None)])
async def test_the_policy_caps_an_engine_at_a_wall_and_never_at_the_ceiling(ceiling, cap):
    found = [await explore(test_walls.engine(fits=n), test_walls.LOOSE, ceiling) for n in (23, 5)]
    findings = [Finding.of(Size(1, 1), envelope, None) for envelope in found]
    policy = yaml.safe_load(Survey(NOBODY, "m", test_walls.LOOSE, None, findings).policy())
    assert policy["pools"]["m"].get("max_concurrency") == cap


def test_an_engine_that_is_not_there(tmp_path):
    assert f"cannot read {NOBODY}" in lab(tmp_path, "sweep", NOBODY).stderr


def terse(*usage):
    """An engine whose every reply is one token."""

    async def handler(request):
        return web.Response(body=stream(delta("a", "stop"), *usage))

    return RawTestServer(handler)


async def test_replies_that_end_early_are_not_counted_at_full_length():
    async with terse({"usage": {"prompt_tokens": 20, "completion_tokens": 1}}) as server:
        probe = await Probe.connect(url_of(server.port), "m", "", seconds=0)
        step = await probe.step(Size(20, 10), 1)
    assert (step.calls_per_s, step.failures) == (0, 1)
    assert step.failure == "a reply ended at 1 of 10 tokens, despite ignore_eos"


async def test_an_engine_that_counts_no_tokens_is_refused():
    async with terse() as server:
        with pytest.raises(LabError, match="no `usage`"):
            await Probe.connect(url_of(server.port), "m", "", seconds=0)
