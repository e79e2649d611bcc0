"""The lab's drills on real vLLM."""

import json

import pytest

from tests.engines.vllm import KEY
from tests.lab.commands import drill, settings


def test_it_starts_vllm_once_for_all_arms_and_reads_each_api(launcher, tmp_path):
    launcher.find("vllm")
    brief = settings(
        *("fleet.replicas=1", "fleet.standby=0", "events=[]", "settle=1m"),
        *(f"shapes.{name}.output=8" for name in ("chat", "chat-tools", "chat-seeded")),
        *(f"shapes.{api}-tools.output=8" for api in ("messages", "responses")),
    )
    runs = drill(tmp_path, "crash-vllm", *brief)
    assert [path.name for path in (tmp_path / "out/logs").glob("vllm-*")] == ["vllm-1"]
    for run in runs.values():
        assert (run["outcomes"], run["left_over"], run["wasted"]) == ({"delivered": 20}, {}, 0)
        assert all(phase["first_token"]["p50"] for phase in run["phases"].values())
        # A prompt of 100 tokens, about 30 of chat template, and 8 of output.
        assert run["phases"]["chat"]["tokens"] / 4 == pytest.approx(138, abs=6)


def test_tiers_measures_capacity_tunes_haproxy_and_reports_both_arms(vllm, tmp_path):
    options = [f"--engine={vllm.url}", f"--engine-key={KEY}", "--arm=tidegate", "--arm=haproxy"]
    small = settings(
        "shapes.document.prompt=60", "shapes.chat.output=4", "shapes.document.output=4"
    )
    small += settings("arms.haproxy.tune=[queue_timeout]", "settle=1m")
    runs = drill(tmp_path, "tiers-vllm", "--length=0.1", *options, *small)
    results = json.loads((tmp_path / "out/results.json").read_text())
    calls = round(1.7 * results["capacity"]["overload"] * 4)
    assert {arm: run["total"]["calls"] for arm, run in runs.items()} == {
        "tidegate": calls,
        "haproxy": calls,
    }
    assert all(run["total"]["delivered"] for run in runs.values())
    assert [trial["chosen"] for trial in results["tuning"]].count(True) == 1
    assert "haproxy" in (tmp_path / "out/report.html").read_text()


def test_a_mooncake_trace_hits_the_cache_of_a_vllm_that_is_named_by_url(vllm, tmp_path):
    rows = [
        {"timestamp": 0, "input_length": 600, "output_length": 2, "hash_ids": [0, n]}
        for n in (1, 2, 3)
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = [f"--engine={vllm.url}", f"--engine-key={KEY}", "--trace=t.jsonl", "--arm=tidegate"]
    run = drill(tmp_path, "conversations", *options, "--set=tenants.app={}")["tidegate"]
    assert run["outcomes"] == {"delivered": 3}
    # Two calls find the first block, but for what does not fill one of vLLM's own.
    assert run["prefix_hit_rate"] == pytest.approx(2 * 512 / (3 * 600), abs=0.15)
