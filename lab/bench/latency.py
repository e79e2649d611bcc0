"""How long each feature keeps its user waiting, one request at a time, small and large."""

import asyncio
import io
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from time import monotonic

import msgspec

from gateway.wire.endpoints import ENDPOINTS, Api
from lab.bench.cost import Effort
from lab.bench.figures import Figures
from lab.bench.loads import CHAT, CONNECTIONS, PATIENCE, SMALL, Calls, chat
from lab.bench.rig import Front, Rig
from lab.fleet.gateways import Gateway
from lab.fleet.processes import module
from lab.fleet.replicas import MODEL
from lab.load.client import bearer

HUGE = 20 * 10**6
_JSON = "application/json"
_FORM = "multipart/form-data; boundary=part"
_QUICK = 0.1  # seconds; anything quicker is repeated, as one sample would be mostly noise

type Action = Callable[[], Awaitable[object]]


async def features(rig: Rig, effort: Effort) -> Figures:
    figures = Figures("Milliseconds for a request or a command", "feature")
    for tenants in (3, 1000):
        column = f"{tenants:,} tenants"
        front, gateway = await rig.tidegate(f"features-{tenants}", tenants=tenants)
        await Calls(rig, front).run(1 + tenants // CONNECTIONS)  # so that each has its metrics
        for row, action in _User(rig, front, gateway).actions():
            began, samples = monotonic(), 0
            while samples < min(effort.rounds, 2) or (
                samples < 20 and monotonic() < began + _QUICK
            ):
                start, samples = monotonic(), samples + 1
                await action()
                figures.add(row, column, 1000 * (monotonic() - start))
        figures.add("reload", column, 1000 * await _reload(rig, gateway))
        await gateway.child.stop(PATIENCE)
        start = monotonic()
        await gateway.start()
        figures.add("tidegate serve, until ready", column, 1000 * (monotonic() - start))
        await gateway.child.stop(PATIENCE)
    return figures


class _User:
    def __init__(self, rig: Rig, front: Front, gateway: Gateway) -> None:
        self._rig, self._front, self._gateway = rig, front, gateway

    def actions(self) -> Iterator[tuple[str, Action]]:
        url, admin, ask = self._front.url, self._gateway.admin_url, self._ask
        small, huge = chat("small", SMALL), chat("huge", HUGE)
        yield "the engine alone", partial(ask, self._front.stub + CHAT, small)
        for path in ENDPOINTS:
            yield path, partial(ask, url + path, *_request(path))
        yield "the engine alone, 20 MB", partial(ask, self._front.stub + CHAT, huge)
        yield "20 MB in one message", partial(ask, url + CHAT, huge)
        turns = [{"role": "user", "content": f"{turn:0170}"} for turn in range(HUGE // 200)]
        many = msgspec.json.encode({"model": MODEL, "messages": turns})
        yield f"20 MB in {len(turns):,} messages", partial(ask, url + CHAT, many)
        yield "20 MB of audio", partial(ask, f"{url}/v1/audio/transcriptions", _form(HUGE), _FORM)
        for path in ("/v1/models", "/ready"):
            yield path, partial(ask, url + path)
        for path in ("/metrics", "/status", "/status?history"):
            yield path, partial(ask, admin + path)
        for args in (["--help"], ["check", self._gateway.file], ["status", "--admin", admin]):
            command = partial(self._rig.measured.output, "command", module("gateway", *args))
            yield f"tidegate {args[0]}", command

    async def _ask(self, url: str, body: bytes | None = None, kind: str = _JSON) -> None:
        headers = bearer(self._front.keys[0]) | {"content-type": kind}
        method, data = ("POST", io.BytesIO(body)) if body else ("GET", None)
        async with self._rig.http.request(method, url, data=data, headers=headers) as reply:
            await reply.read()
            if reply.status != 200:
                raise self._front.child.failure(f"answered {url} with {reply.status}")


async def _reload(rig: Rig, gateway: Gateway) -> float:
    """Seconds from the signal until a new tenant is let in."""
    headers, began = bearer(gateway.reload()), monotonic()
    while monotonic() < began + PATIENCE:
        async with rig.http.get(f"{gateway.url}/v1/models", headers=headers) as reply:
            if reply.status == 200:
                return monotonic() - began
        await asyncio.sleep(0.005)
    raise gateway.child.failure("did not reload")


def _request(path: str) -> tuple[bytes, str]:
    if ENDPOINTS[path] is Api.OPAQUE and not path.endswith("/speech"):
        return _form(SMALL), _FORM
    text = "tide " * (SMALL // 5)
    messages = {"messages": [{"role": "user", "content": text}]}
    shapes: dict[str, Mapping[str, object]] = {
        CHAT: messages,
        "/v1/completions": {"prompt": text},
        "/v1/messages": {**messages, "max_tokens": 16},
        "/v1/messages/count_tokens": messages,
        "/v1/rerank": {"query": "tide", "documents": [text]},
        "/v1/score": {"text_1": "tide", "text_2": text},
    }
    return msgspec.json.encode({"model": MODEL, **shapes.get(path, {"input": text})}), _JSON


def _form(size: int) -> bytes:
    part = b"--part\r\nContent-Disposition: form-data; name=%s\r\n\r\n%s\r\n"
    audio = part % (b'"file"; filename="tide.wav"', bytes(size))
    return audio + part % (b'"model"', MODEL.encode()) + b"--part--\r\n"
