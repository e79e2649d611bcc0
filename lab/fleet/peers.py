"""Other proxies, for comparison. Each is found on PATH and listens on loopback only.

None has a limit unless the arm sets one. nginx and HAProxy have no defaults for streaming LLM
replies, so they get what an operator would give them: no buffering, kept-alive connections, long
timeouts, and a try on another replica when one refuses.
"""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import yaml

from lab.errors import LabError
from lab.fleet.processes import HOST, Child, Processes, free_port, program, url_of
from lab.fleet.replicas import MODEL
from lab.load.client import Hints, bearer
from lab.scenario.schema import SMG_PLACES, Arm

KEY_VARIABLE = "TIDEGATE_ENGINE_KEY"  # so that the engines' key is in no file beside the report
_QUEUE_SIZE = 1000  # as deep as Tidegate's, so that the arm's timeout is what bounds the wait
_SMG_CLASSES = {"high": "interactive", "normal": "default", "low": "bulk"}
_THUNDERAGENT_INTERVAL = 5  # seconds: its default, for scheduling and for scraping


@dataclass(frozen=True)
class Backends:
    urls: Sequence[str]
    model: str = MODEL
    key: str | None = None
    standby: int = 0
    speedup: float = 1

    def servers(self) -> list[tuple[str, str]]:
        """As nginx and HAProxy take them: each address, and the word for a standby."""
        serving, found = len(self.urls) - self.standby, []
        for index, url in enumerate(map(urlsplit, self.urls)):
            if url.scheme != "http" or url.path or "@" in url.netloc:
                raise LabError(f"this peer is set up only for http://HOST:PORT, not {url.geturl()}")
            address = url.netloc if url.port else f"{url.netloc}:80"
            found.append((address, "backup" * (index >= serving)))
        return found


class Launch(NamedTuple):
    args: list[str]
    ready_path: str = "/health"
    env: dict[str, str] | None = None
    hints: Hints = Hints()


def _nginx(arm: Arm, port: int, backends: Backends, folder: Path) -> Launch:
    servers = " ".join(f"server {at} max_fails=0 {backup};" for at, backup in backends.servers())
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


def _haproxy(arm: Arm, port: int, backends: Backends, folder: Path) -> Launch:
    cap = f"maxconn {arm.per_replica}" if arm.per_replica else ""
    servers = "\n".join(
        f"  server r{index} {address} check inter 500ms {cap} {backup}"
        for index, (address, backup) in enumerate(backends.servers())
    )
    key = f'http-request set-header authorization "Bearer ${{{KEY_VARIABLE}}}"'
    config = folder / "haproxy.cfg"
    config.write_text(f"""\
listen lab
  bind {HOST}:{port}
  mode http
  balance {"hdr(x-session-id)" if arm.sticky else "leastconn"}
  option abortonclose
  option http-no-delay
  option redispatch 1
  option http-buffer-request
  retry-on conn-failure empty-response 503
  option httpchk GET /health
  timeout check 5s
  timeout connect 5s
  timeout client 1h
  timeout server 1h
  timeout queue {math.ceil((arm.queue_timeout or 3600) / backends.speedup * 1000)}ms
  http-request set-priority-class int(-1) if {{ req.hdr(authorization) -m beg "Bearer high-" }}
  http-request set-priority-class int(1) if {{ req.hdr(authorization) -m beg "Bearer low-" }}
  {key if backends.key else ""}
{servers}
""")
    sticky = Hints(headers=lambda call: {"x-session-id": call.session or call.id})
    return Launch(["-db", "-f", str(config)], hints=sticky if arm.sticky else Hints())


def _whole_seconds(arm: Arm, backends: Backends) -> int:
    """The queue timeout, as smg and vllm-router take it."""
    return math.ceil((arm.queue_timeout or 3600) / backends.speedup)


def _router(arm: Arm, port: int, backends: Backends, folder: Path) -> Launch:
    """smg and vllm-router descend from one program and share these options."""
    args = ["--host", HOST, "--port", str(port)]
    args += ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
    args += ["--worker-startup-check-interval", "1", "--worker-urls", *backends.urls]
    if arm.per_replica:
        args += [f"--max-concurrent-requests={arm.per_replica * len(backends.urls)}"]
        args += [f"--queue-size={_QUEUE_SIZE}"]
    if arm.queue_timeout:
        args += [f"--queue-timeout-secs={_whole_seconds(arm, backends)}"]
    return Launch(args, "/readiness")


def _smg(arm: Arm, port: int, backends: Backends, folder: Path) -> Launch:
    own = ["launch", "--backend", "vllm", "--disable-tokenizer-autoload", "--log-level", "warn"]
    if not arm.reserved:
        shared = _router(arm, port, backends, folder)
        return shared._replace(args=own + shared.args)
    # Its priority scheduler ignores the cap and counts on a fixed number of places per worker.
    # Reserving the surplus for a class that nobody uses brings that down to the arm's.
    shared = _router(arm.model_copy(update={"per_replica": SMG_PLACES}), port, backends, folder)
    surplus = max(0, SMG_PLACES - (arm.per_replica or SMG_PLACES)) * len(backends.urls)
    floors = {"system": surplus, "interactive": arm.reserved, "default": 0, "bulk": 0}
    common = {
        "queue_size": _QUEUE_SIZE,
        "queue_timeout_secs": _whole_seconds(arm, backends),
        "starvation_threshold_secs": 3600,
        "can_preempt": False,
    }
    config = folder / "smg.yaml"
    classes = {name: {"reserved_floor": floor, **common} for name, floor in floors.items()}
    classes["interactive"]["can_preempt"] = arm.preempt
    config.write_text(yaml.safe_dump({"classes": classes}))
    own += ["--priority-scheduler-enabled", f"--priority-scheduler-config={config}"]
    own += ["--priority-scheduler-default-max-class=interactive"]
    hints = Hints(headers=lambda call: {"x-smg-priority": _SMG_CLASSES[call.priority]})
    return shared._replace(args=own + shared.args, hints=hints)


def _litellm(arm: Arm, port: int, backends: Backends, folder: Path) -> Launch:
    secret = {"api_key": f"os.environ/{KEY_VARIABLE}"} if backends.key else {}
    params = {"model": f"hosted_vllm/{backends.model}", **secret}
    models = [
        {"model_name": backends.model, "litellm_params": params | {"api_base": f"{url}/v1"}}
        for url in backends.urls
    ]
    config = folder / "litellm.yaml"
    config.write_text(yaml.safe_dump({"model_list": models}))
    key = f"sk-{secrets.token_hex(32)}"
    return Launch(
        ["--host", HOST, "--port", str(port), "--config", str(config)],
        "/health/liveliness",
        {"LITELLM_MASTER_KEY": key, "LITELLM_LOCAL_MODEL_COST_MAP": "True"},  # download no prices
        Hints(headers=lambda _: bearer(key)),
    )


def _thunderagent(arm: Arm, port: int, backends: Backends, folder: Path) -> Launch:
    """It schedules sessions, so each call must name its own, and the end of one must be told."""
    interval = _THUNDERAGENT_INTERVAL / backends.speedup
    args = [
        f"--host={HOST}",
        f"--port={port}",
        f"--backends={','.join(backends.urls)}",
        "--metrics",
    ]
    args += [f"--scheduler-interval={interval}", f"--metrics-interval={interval}"]
    hints = Hints(
        fields=lambda call: {"program_id": call.session or call.id}, release="/programs/release"
    )
    return Launch(args, hints=hints)


PEERS: dict[str, Callable[[Arm, int, Backends, Path], Launch]] = {
    "nginx": _nginx,
    "haproxy": _haproxy,
    "smg": _smg,
    "vllm-router": _router,
    "litellm": _litellm,
    "thunderagent": _thunderagent,
}


def is_missing(arm: Arm) -> bool:
    return arm.via in PEERS and program(arm.via) is None


class Peer(NamedTuple):
    child: Child
    url: str
    hints: Hints


async def start_peer(processes: Processes, arm: Arm, backends: Backends) -> Peer:
    port = free_port()
    launch = PEERS[arm.via](arm, port, backends, processes.folder)
    env = {KEY_VARIABLE: backends.key or "", **(launch.env or {})}
    child = processes.start(arm.via, [program(arm.via) or arm.via, *launch.args, *arm.args], env)
    await processes.ready(child, url_of(port) + launch.ready_path)
    return Peer(child, url_of(port), launch.hints)
