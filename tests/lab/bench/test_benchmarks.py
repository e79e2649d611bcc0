"""The benchmarks at their smallest. What is checked is their counting, never a speed."""

import asyncio
import json
import os
import shutil
import sys
from collections import Counter

import pytest

from lab.bench.engine import TRANSFORMERS_PYTHON
from lab.bench.loads import Calls, Streams
from lab.bench.rig import Front, fresh_rig
from lab.errors import LabError
from lab.fleet.processes import program
from tests.lab.commands import lab

pytestmark = pytest.mark.skipif(
    sys.platform != "linux"
    or len(os.sched_getaffinity(0)) < 2
    or not (shutil.which("wrk") or os.environ.get("CI")),
    reason="needs Linux, two cores and wrk",
)


def samples(folder, *args, env=None):
    done = lab(folder, *args, "--rounds=1", "--out=out", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((folder / "out/results.json").read_text())
    return results["figures"][0]["samples"], results["warnings"]


async def test_loads_count_what_the_gateway_counts_and_check_statuses(tmp_path):
    async with fresh_rig(tmp_path) as rig:
        front, gateway = await rig.tidegate("gateway")
        assert os.sched_getaffinity(front.child.process.pid).isdisjoint(os.sched_getaffinity(0))
        assert await Calls(rig, front, idempotency_key="@").run(3) == 96
        assert await rig.metric(gateway, "tidegate_calls_total") == 96
        await Calls(rig, front, opening="again", idempotency_key="again").run(1)
        assert await rig.metric(gateway, "tidegate_calls_total") == 96 + len(front.keys)
        with pytest.raises(LabError, match="401: 32"):
            await Calls(rig, front, keys=["wrong"]).run(1)
        async with Streams(rig, front) as streams:
            await streams.open(4)
            assert await streams.run(2) == 400
        await Calls(rig, front).run(1)
        await gateway.child.stop(30)
        with pytest.raises(LabError, match="unanswered"):  # and not the last load's count again
            await Calls(rig, front).run(1)
        with pytest.raises(LabError, match="has exited"):
            front.cpu()
    lines = [
        json.loads(line) for line in front.child.log.read_text().splitlines() if line[0] == "{"
    ]
    tokens = Counter(line["output_tokens"] for line in lines if line["outcome"] == "abandoned")
    assert tokens == {126: 4}  # estimated from the 503 characters of 101 chunks


async def test_cpu_time_includes_child_processes(tmp_path):
    burn = "import time\nwhile time.process_time() < 0.2: pass\nprint(flush=True); time.sleep(60)"
    async with fresh_rig(tmp_path) as rig:
        child = rig.measured.start("shell", ["sh", "-c", '"$0" -c "$1"; :', sys.executable, burn])
        while child.alive and not child.log.read_text():
            await asyncio.sleep(0.02)
        assert Front(child, "", "", []).cpu() >= 0.2


def test_overhead_measures_the_chosen_arms_and_skips_a_missing_peer(tmp_path):
    for name in ("wrk", "taskset"):
        (tmp_path / name).symlink_to(shutil.which(name))
    choice = ["--case=large", "--case=chunk", "--arm=relay", "--arm=smg", "--seconds=0.01"]
    found, warnings = samples(tmp_path, "overhead", *choice, env={"PATH": str(tmp_path)})
    assert {arm: list(row) for arm, row in found.items()} == {
        "relay": ["100 KB call", "streamed chunk"]
    }
    assert warnings == ["Skipped smg: smg is not on PATH."]


def test_engine_measures_the_replica_and_its_peer_unless_that_is_missing(tmp_path):
    choice = ["--arm=replica", "--arm=llama.cpp", "--batch=2"]
    found, warnings = samples(tmp_path, "engine", *choice)
    installed = program("llama-batched-bench")
    arms = ["replica", "llama.cpp"] if installed else ["replica"]
    assert {arm: list(row) for arm, row in found.items()} == {arm: ["batch 2"] for arm in arms}
    skipped = ["Skipped llama.cpp: llama-batched-bench is not on PATH."]
    assert warnings == ([] if installed else skipped)


@pytest.mark.skipif(
    not (TRANSFORMERS_PYTHON.exists() or os.environ.get("CI")), reason="needs transformers"
)
def test_engine_runs_transformers_in_its_own_environment(tmp_path):
    found, warnings = samples(tmp_path, "engine", "--arm=transformers", "--batch=1")
    assert (list(found["transformers"]), warnings) == (["batch 1"], [])


def test_an_unknown_case_is_named_with_those_that_exist(tmp_path):
    done = lab(tmp_path, "overhead", "--case=tiny")
    assert done.returncode == 1
    assert "there is no case 'tiny'; the cases are: small, large" in done.stderr
