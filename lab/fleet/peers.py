"""Other proxies, for comparison. Each is found on PATH and listens on loopback only.

None has a limit unless the arm sets one. nginx and HAProxy have no defaults for streaming LLM
replies, so they get what an operator would give them: no buffering, kept-alive connections, long
timeouts, and a try on another replica when one refuses.
"""

import math
import secrets
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from lab.fleet.processes import HOST, Child, Processes, free_port, url_of
from lab.fleet.replicas import MODEL
from lab.load.client import bearer
from lab.scenario.schema import Arm, Priority

_QUEUE_SIZE = 1000  # as deep as Tidegate's, so that the arm's timeout is what bounds the wait
_SMG_PLACES = 64
_SMG_CLASSES = {"high": "interactive", "normal": "default", "low": "bulk"}


class Launch(NamedTuple):
    args: list[str]
    ready_path: str = "/health"
    env: dict[str, str] | None = None
    headers: Callable[[Priority], dict[str, str]] = lambda _: {}  # that its clients must send


def _nginx(arm: Arm, port: int, replicas: Sequence[int], folder: Path) -> Launch:
    servers = " ".join(f"server {HOST}:{replica} max_fails=0;" for replica in replicas)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(f"""\
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 16384; }}
http {{
  access_log off; client_max_body_size 32m; client_body_buffer_size 1m;
  {" ".join(f"{kind}_temp_path nginx-temp;" for kind in kinds)}
  upstream replicas {{ {servers} keepalive 256; keepalive_timeout 3s; }}
  server {{
    listen {HOST}:{port} backlog=4096;
    location / {{
      proxy_pass http://replicas; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off; proxy_read_timeout 1h;
      proxy_next_upstream error timeout http_503 non_idempotent;
    }}
  }}
}}
""")
    return Launch(["-p", f"{folder.resolve()}/", "-c", "nginx.conf", "-e", "stderr"])


def _haproxy(arm: Arm, port: int, replicas: Sequence[int], folder: Path) -> Launch:
    cap = f"maxconn {arm.per_replica}" if arm.per_replica else ""
    servers = "\n".join(f"  server r{p} {HOST}:{p} check inter 500ms {cap}" for p in replicas)
    config = folder / "haproxy.cfg"
    config.write_text(f"""\
listen lab
  bind {HOST}:{port}
  mode http
  balance leastconn
  option abortonclose
  option http-no-delay
  option redispatch 1
  option http-buffer-request
  retry-on conn-failure empty-response 503
  option httpchk GET /ready
  timeout connect 5s
  timeout client 1h
  timeout server 1h
  timeout queue {math.ceil((arm.queue_timeout or 3600) * 1000)}ms
  http-request set-priority-class int(-1) if {{ req.hdr(authorization) -m beg "Bearer high-" }}
  http-request set-priority-class int(1) if {{ req.hdr(authorization) -m beg "Bearer low-" }}
{servers}
""")
    return Launch(["-db", "-f", str(config)])


def _router(arm: Arm, port: int, replicas: Sequence[int], folder: Path) -> Launch:
    """smg and vllm-router descend from one program and share these options."""
    args = ["--host", HOST, "--port", str(port)]
    args += ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
    args += ["--worker-startup-check-interval", "1", "--worker-urls", *map(url_of, replicas)]
    if arm.per_replica:
        args += [f"--max-concurrent-requests={arm.per_replica * len(replicas)}"]
        args += [f"--queue-size={_QUEUE_SIZE}"]
    if arm.queue_timeout:
        args += [f"--queue-timeout-secs={math.ceil(arm.queue_timeout)}"]  # whole seconds only
    return Launch(args, "/readiness")


def _smg(arm: Arm, port: int, replicas: Sequence[int], folder: Path) -> Launch:
    own = ["launch", "--backend", "vllm", "--disable-tokenizer-autoload", "--log-level", "warn"]
    if not arm.reserved:
        shared = _router(arm, port, replicas, folder)
        return shared._replace(args=own + shared.args)
    # Its priority scheduler ignores the cap and counts on a fixed number of places per worker.
    # Reserving the surplus for a class that nobody uses brings that down to the arm's.
    shared = _router(arm.model_copy(update={"per_replica": _SMG_PLACES}), port, replicas, folder)
    surplus = max(0, _SMG_PLACES - (arm.per_replica or _SMG_PLACES)) * len(replicas)
    floors = {"system": surplus, "interactive": arm.reserved, "default": 0, "bulk": 0}
    common = {
        "queue_size": _QUEUE_SIZE,
        "queue_timeout_secs": math.ceil(arm.queue_timeout or 3600),
        "starvation_threshold_secs": 3600,
        "can_preempt": False,
    }
    config = folder / "smg.yaml"
    classes = {name: {"reserved_floor": floor, **common} for name, floor in floors.items()}
    config.write_text(yaml.safe_dump({"classes": classes}))
    own += ["--priority-scheduler-enabled", f"--priority-scheduler-config={config}"]
    own += ["--priority-scheduler-default-max-class=interactive"]
    return shared._replace(
        args=own + shared.args, headers=lambda priority: {"x-smg-priority": _SMG_CLASSES[priority]}
    )


def _litellm(arm: Arm, port: int, replicas: Sequence[int], folder: Path) -> Launch:
    models = [
        {
            "model_name": MODEL,
            "litellm_params": {"model": f"hosted_vllm/{MODEL}", "api_base": f"{url_of(p)}/v1"},
        }
        for p in replicas
    ]
    config = folder / "litellm.yaml"
    config.write_text(yaml.safe_dump({"model_list": models}))
    key = f"sk-{secrets.token_hex(32)}"
    return Launch(
        ["--host", HOST, "--port", str(port), "--config", str(config)],
        "/health/liveliness",
        {"LITELLM_MASTER_KEY": key, "LITELLM_LOCAL_MODEL_COST_MAP": "True"},  # download no prices
        lambda _: bearer(key),
    )


PEERS: dict[str, Callable[[Arm, int, Sequence[int], Path], Launch]] = {
    "nginx": _nginx,
    "haproxy": _haproxy,
    "smg": _smg,
    "vllm-router": _router,
    "litellm": _litellm,
}


def is_missing(arm: Arm) -> bool:
    return arm.via in PEERS and shutil.which(arm.via) is None


class Peer(NamedTuple):
    child: Child
    url: str
    headers: Callable[[Priority], dict[str, str]]


async def start_peer(processes: Processes, arm: Arm, replicas: Sequence[int]) -> Peer:
    """The peer, ready, in front of the replicas on these ports."""
    port = free_port()
    launch = PEERS[arm.via](arm, port, replicas, processes.folder)
    child = processes.start(arm.via, [arm.via, *launch.args, *arm.args], launch.env)
    await processes.ready(child, url_of(port) + launch.ready_path)
    return Peer(child, url_of(port), launch.headers)
