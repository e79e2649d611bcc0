"""The shipped rules and queries, on the real programs."""

import itertools
import json
import math
import re
import subprocess
from pathlib import Path

import aiohttp
import pytest
import yaml

from gateway.telemetry.ailments import Ailment
from gateway.telemetry.families import FAMILIES
from gateway.telemetry.figures import SHED
from tests.gateway.harness import pool, tenants
from tests.gateway.telemetry.support import program
from tests.gateway.waiting import free_port, until

ROOT = Path(__file__).parents[3]
RULES = ROOT / "config/prometheus/rules.yaml"


def test_the_rules_pass_their_own_tests():
    tests = RULES.with_name("rules_test.yaml")
    subprocess.run([program("promtool"), "test", "rules", tests], check=True)


def test_every_finding_has_a_tested_alert_on_real_metrics():
    text = RULES.read_text()
    alerts = [rule for rule in yaml.safe_load(text)["groups"][0]["rules"] if "alert" in rule]
    assert [(a["annotations"]["runbook"], a["labels"]["severity"]) for a in alerts] == [
        (f"docs/runbook.md#{ailment.name.lower()}", ailment.value.severity) for ailment in Ailment
    ]
    for alert in alerts:
        assert f'"{alert["alert"]}"' in RULES.with_name("rules_test.yaml").read_text()
        assert f"`{alert['alert']}`" in (ROOT / "docs/runbook.md").read_text()
    used = re.findall(r"(?<!:)\btidegate_\w+", text)
    assert {re.sub("_(sum|count)$", "", name) for name in used} <= set(FAMILIES)
    assert f'reason=~"{"|".join(SHED)}"' in text


def shipped_queries():
    dashboard = json.loads((ROOT / "config/grafana/tidegate.json").read_text())
    queries = [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", ())]
    for variable in dashboard["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        queries.append(f'{metric}{{{label}!=""}}')
    page = (ROOT / "docs/metrics.md").read_text()
    queries += re.findall(r"```promql\n(.*?)```", page, re.DOTALL)
    queries += [query.replace("llama", "m") for query in re.findall("query: (.*)", page)]
    return {re.sub(r"\$pool|\$tenant", ".*", q).replace("$__rate_interval", "1m") for q in queries}


@pytest.fixture
def prometheus(tmp_path):
    binary, address, started = program("prometheus"), f"127.0.0.1:{free_port()}", []

    def start(target):
        job = {"job_name": "tidegate", "static_configs": [{"targets": [target]}]}
        settings = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(settings))
        options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command = [binary, *options, f"--web.listen-address={address}"]
        started.append(subprocess.Popen(command, cwd=tmp_path))
        return f"http://{address}/api/v1/query"

    yield start
    for process in started:
        process.kill()
        process.wait()


async def test_every_query_finds_figures_in_a_real_prometheus(gateway, engine, prometheus):
    ticks = itertools.count()
    counters = ("num_preemptions", "prefix_cache_queries", "prefix_cache_hits")
    engine.pages["/metrics"] = lambda: (
        engine.vllm_page() + "".join(f"vllm:{name}_total {next(ticks)}\n" for name in counters)
    )
    gw = await gateway(
        pool(engine, cost_per_hour=2), tenants=tenants(a={"slo": {"ttft": "1m", "tpot": "1s"}})
    )
    url, unanswered = prometheus(f"127.0.0.1:{gw.admin_port}"), shipped_queries()
    assert len(unanswered) > 20
    engine.hold_at = 3
    await (await gw.chat(key="a", stream=True).heard()).hang_up()
    engine.release()

    async def answered(query):
        try:
            answer = await gw.request("GET", url, params={"query": query})
        except aiohttp.ClientConnectionError:
            return False
        if answer.status == 503:  # it is still starting
            return False
        assert answer.status == 200, (query, answer.body)
        return any(math.isfinite(float(s["value"][1])) for s in answer.json["data"]["result"])

    async def all_answered():
        await gw.chat(key="a", stream=True)
        for prompt in ("kept", "kept", "refused"):
            await gw.chat(prompt, key="a", idempotency="k")
        unanswered.difference_update([query for query in list(unanswered) if await answered(query)])
        return not unanswered

    await until(lambda: answered("up == 1"), seconds=60)
    try:
        await until(all_answered)
    finally:
        assert unanswered == set()
