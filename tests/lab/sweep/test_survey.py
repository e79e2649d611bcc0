import asyncio
import json
import subprocess

import pytest

from lab.fleet.processes import Processes, free_port, module, url_of
from lab.fleet.replicas import start_replicas
from lab.load.prompts import Prompts
from lab.sweep.probe import Probe, Size
from tests.lab.commands import lab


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


def test_an_engine_that_is_not_there(tmp_path):
    assert "cannot read http://127.0.0.1" in lab(tmp_path, "sweep", url_of(free_port())).stderr
