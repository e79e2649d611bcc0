import json
import os
import shlex
import signal
import socket
import subprocess

import psutil
import pytest

from lab.fleet.processes import HOST, free_port, module
from tests.lab.commands import lab, survivors
from tests.lab.test_drills import needs_redis


@pytest.mark.parametrize(
    ("ending", "gateways"),
    [(signal.SIGINT, 1), (signal.SIGTERM, 1), pytest.param(signal.SIGKILL, 2, marks=needs_redis)],
)
def test_its_curl_line_works_and_nothing_outlives_it(ending, gateways, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("up")  # short, as workers keep Unix sockets below it
    env = os.environ | {"TMPDIR": str(scratch)}
    ports = ["--port", free_port(), "--admin-port", free_port()]
    argv = module("lab", "up", "--model=sim", "--replicas=1", "--gateways", gateways, *ports)
    with subprocess.Popen(argv, cwd=scratch, env=env, stdout=subprocess.PIPE, text=True) as up:
        try:
            curl = shlex.split(next(line for line in up.stdout if line.startswith("curl")))
            children = psutil.Process(up.pid).children(recursive=True)
            reply = json.loads(subprocess.run(curl, capture_output=True).stdout)
        finally:
            up.send_signal(ending)
    assert reply["usage"]["completion_tokens"] == 32
    assert len(children) >= 2 + gateways
    assert survivors(children) == []
    assert list(scratch.iterdir()) == []
    assert up.returncode == (-ending if ending == signal.SIGKILL else 0)


def test_a_port_in_use_is_named_before_anything_starts(tmp_path):
    with socket.create_server((HOST, 0)) as taken:
        done = lab(tmp_path, "up", "--port", taken.getsockname()[1])
    assert "set --port" in done.stderr


def test_clients_and_the_dashboard_cannot_share_a_port(tmp_path):
    port = free_port()
    done = lab(tmp_path, "up", "--port", port, "--admin-port", port)
    assert f"cannot share port {port}" in done.stderr


def test_a_replica_that_cannot_start_says_why(tmp_path):
    (tmp_path / "own.yaml").write_text(
        "fleet: {replicas: 1, engine: {model: tinygpt, kv_blocks: 1}}\n"
        "shapes: {a: {prompt: 50, output: 5}}\nphases: [{name: p, calls: 1}]"
    )
    done = lab(tmp_path, "run", "own.yaml", "--arm=direct")
    assert done.returncode == 1
    assert "replica-0 did not start" in done.stdout
    assert "--kv-blocks" in done.stdout
