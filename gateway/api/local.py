"""The paths that the gateway answers itself."""

import msgspec

from gateway.calls.output import Reply
from gateway.config.schema import UNNAMED
from gateway.core import Core
from gateway.http.message import Request
from gateway.policy.reasons import Reason, Refused

_MODELS = "/v1/models"


def unauthenticated(request: Request, core: Core) -> Reply | None:
    """Probes and CORS preflights, which carry no key."""
    if request.method == "POST":
        return None
    if request.method == "OPTIONS" and core.policy.cors.origins:
        return Reply(204, [], b"")
    if request.path == "/health":
        return _json({"alive": True})
    if request.path == "/ready":
        return _json({"ready": core.ready}, status=200 if core.ready else 503)
    return None


def models(request: Request, core: Core) -> Reply | None:
    path, names = request.path, core.policy.pools.keys()
    if request.method != "GET" or not (path == _MODELS or path.startswith(f"{_MODELS}/")):
        return None
    if name := path[len(_MODELS) + 1 :]:
        if name not in names and len(names) > 1:
            raise Refused.because(Reason.UNKNOWN_MODEL)
        return _json(_model(name))
    served = []
    if names == {UNNAMED}:  # an engine would refuse that name
        served = sorted({m.id for member in core.fleet.members.values() for m in member.models})
    data = [_model(name) for name in served or names]
    return _json({"object": "list", "data": data, "has_more": False})


def _model(name: str) -> dict[str, object]:
    """With the fields that OpenAI's and Anthropic's SDKs each require."""
    openai = {"object": "model", "created": 0, "owned_by": "tidegate"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"id": name, **openai, **anthropic}


def _json(document: object, status: int = 200) -> Reply:
    return Reply(status, [("Content-Type", "application/json")], msgspec.json.encode(document))
