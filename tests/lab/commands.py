"""Running `tidegate-lab` as a user does."""

import json
import os
import socket
import subprocess
from contextlib import suppress
from time import monotonic, sleep

import psutil

from lab.fleet.processes import HOST, module, url_of

_unheard = socket.socket()  # it holds a port, and never listens
_unheard.bind((HOST, 0))
NOBODY = url_of(_unheard.getsockname()[1])


def lab(folder, *args, env=None):
    env = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")} | (env or {})
    return subprocess.run(module("lab", *args), cwd=folder, env=env, capture_output=True, text=True)


def settings(*changes):
    return [f"--set={change}" for change in changes]


def drill(folder, scenario, *args):
    """Run a shipped scenario, or the text of one. Returns each arm's figures."""
    if "\n" in scenario:
        (folder / "own.yaml").write_text(scenario)
        scenario = "own.yaml"
    done = lab(folder, "run", scenario, "--out", "out", *args)
    assert done.returncode == 0, done.stdout + done.stderr
    return {
        run["arm"]: run for run in json.loads((folder / "out/results.json").read_text())["runs"]
    }


def survivors(processes, patience=30):
    """Those still running once they have had time to die. A zombie only waits to be reaped."""
    deadline = monotonic() + patience
    while True:
        alive = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                alive += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        if not alive or monotonic() > deadline:
            return alive
        sleep(0.05)
