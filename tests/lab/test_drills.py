"""The shipped drills of Tidegate's operations, scaled down."""

import os
import shutil

import pytest

from gateway.telemetry.families import FAMILIES
from lab.drill.watch import IDLE_AT_ZERO
from tests.lab.commands import drill, settings

needs_redis = pytest.mark.skipif(
    not shutil.which("redis-server") and not os.environ.get("CI"), reason="no redis-server"
)


def test_the_gauges_that_are_checked_exist():
    assert set(IDLE_AT_ZERO) <= FAMILIES.keys()


def test_chaos_gives_no_wrong_or_cut_reply_and_leaves_nothing(tmp_path):
    brief = settings("arms.tidegate.policy.defaults.coalesce.grace=1s", "phases.0.calls=40000")
    args = ["--arm=tidegate", "--length=0.0125", "--set=settle=1m", *brief]
    run = drill(tmp_path, "chaos", *args)["tidegate"]
    assert {what for _, what in run["events"]} >= {"kill", "reload", "cut", "hang"}
    assert run["failed_attempts"]["disconnected"] > 0
    assert not run["failed_attempts"].keys() & {"wrong", "cut"}
    assert run["total"]["delivered"] > run["total"]["calls"] / 2
    assert run["left_over"] == {}


def test_a_rolling_upgrade_loses_no_call(tmp_path):
    brief = settings("events.0.at=0.3s", "fleet.replicas=2", "client.timeout=1m")
    args = ["--arm=tidegate", "--capacity=30", "--length=0.25", *brief]
    run = drill(tmp_path, "rolling-upgrade", *args)["tidegate"]
    assert [what for _, what in run["events"]] == ["upgrade"] * 2
    assert run["outcomes"] == {"delivered": 60}


@needs_redis
def test_a_rolling_restart_of_gateways_loses_no_call(tmp_path):
    brief = settings("events.0.at=0.3s", "client.timeout=1m", "client.attempts=6")
    args = ["--gateways=2", "--capacity=30", "--length=0.2", *brief]
    run = drill(tmp_path, "gateway-restart", *args)["tidegate"]
    assert [what for _, what in run["events"]] == ["restart gateway"] * 2
    assert run["outcomes"] == {"delivered": 60}
