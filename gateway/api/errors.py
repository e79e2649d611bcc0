"""The one map from a reason to a status and a message, and the error bodies of each API."""

import math
from typing import Any

import msgspec

from gateway.calls.output import Reply
from gateway.policy.reasons import Reason, Refusal
from gateway.wire import sse
from gateway.wire.endpoints import Api

MEANINGS: dict[Reason, tuple[int, str]] = {
    Reason.INVALID_REQUEST: (400, "The request is not valid"),
    Reason.UNAUTHORIZED: (401, "The API key is missing or unknown"),
    Reason.UNKNOWN_PATH: (404, "This path is not served"),
    Reason.UNKNOWN_MODEL: (404, "No pool serves this model"),
    Reason.UNKNOWN_RESPONSE: (404, "No stored response of yours has this id"),
    Reason.WRONG_METHOD: (405, "This path does not take this method"),
    Reason.UPLOAD_TIMEOUT: (408, "The request body took too long to arrive"),
    Reason.BODY_TOO_LARGE: (413, "The request body is too large"),
    Reason.KEY_REUSED: (422, "This Idempotency-Key was used for a different request"),
    Reason.POISON: (422, "Replicas crashed while running this request"),
    Reason.TENANT_CONCURRENCY: (429, "You have too many calls open"),
    Reason.TENANT_QUEUED: (429, "You have too many calls waiting"),
    Reason.REQUESTS_PER_MINUTE: (429, "Your requests for this minute are used up"),
    Reason.TOKENS_PER_MINUTE: (429, "Your tokens for this minute are used up"),
    Reason.RETRY_BUDGET: (429, "The fleet is congested and your retries are used up"),
    Reason.QUEUE_FULL: (503, "The queue is full"),
    Reason.DISPLACED: (503, "A more deserving call took this one's place"),
    Reason.DEADLINE: (503, "The call cannot start in time"),
    Reason.MAX_WAIT: (503, "The call did not start within the time an attempt may wait"),
    Reason.NO_REPLICA: (503, "No replica is usable"),
    Reason.UPLOADS_FULL: (503, "Too many request bodies are arriving at once"),
    Reason.MEMORY_FULL: (503, "The gateway's memory for requests and replies is used up"),
    Reason.CONNECTIONS_FULL: (503, "The gateway has too many connections open"),
    Reason.SHUTTING_DOWN: (503, "This gateway is shutting down"),
    Reason.GATEWAY_LOST: (503, "The gateway that was running this call cannot be reached"),
    Reason.SLOW_READER: (503, "The reply was not read fast enough"),
    Reason.INTERNAL_ERROR: (500, "The gateway failed"),
    Reason.REPLICA_FAILED: (502, "The replica failed"),
    Reason.REPLY_TOO_LARGE: (502, "The replica's reply is too large"),
    Reason.REPLICA_TIMEOUT: (504, "The replica timed out"),
    Reason.CLIENT_TIMEOUT: (504, "The timeout that the client declared has passed"),
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_reply(refusal: Refusal, api: Api | None) -> Reply:
    status = MEANINGS[refusal.reason][0]
    headers = [("Content-Type", "application/json"), ("x-tidegate-reason", refusal.reason)]
    if status in (429, 503):
        pause = refusal.retry_after or 1.0
        headers.append(("Retry-After", str(math.ceil(pause))))
        headers.append(("retry-after-ms", str(math.ceil(pause * 1000))))
    elif status == 401:
        headers.append(("WWW-Authenticate", "Bearer"))
    elif refusal.reason is Reason.REPLY_TOO_LARGE:
        headers.append(("x-should-retry", "false"))
    return Reply(status, headers, msgspec.json.encode(_body(refusal, api)))


def error_event(refusal: Refusal, api: Api | None, response_id: object = None) -> bytes:
    """The OpenAI SDKs raise on data that has an `error`, and Anthropic's on an event so named.

    On Responses, Codex and others look only for `response.failed`, so that comes first.
    """
    body = _body(refusal, api)
    if api is not Api.RESPONSES:
        return sse.encode(body, "error" if api is Api.MESSAGES else None)
    error = {"code": str(body["error"]["code"]), "message": body["error"]["message"]}
    response = {"id": response_id, "object": "response", "status": "failed", "output": []}
    failed = {"type": "response.failed", "response": response | {"error": error}}
    plain = body | error | {"type": "error", "param": None}
    return sse.encode(failed, "response.failed") + sse.encode(plain, "error")


def _body(refusal: Refusal, api: Api | None) -> dict[str, Any]:
    """An engine's own message, type and code take the place of the gateway's."""
    status, text = MEANINGS[refusal.reason]
    types = _ANTHROPIC_TYPES if api is Api.MESSAGES else _OPENAI_TYPES
    usual = "api_error" if api is Api.MESSAGES else "server_error"
    error: dict[str, object] = {
        "type": types.get(status, "invalid_request_error" if status < 500 else usual),
        "message": f"{text} ({refusal.detail})." if refusal.detail else f"{text}.",
        "code": refusal.reason,
    }
    if refusal.cause:
        error |= {name: said for name, said in refusal.cause._asdict().items() if said}
    if api is Api.MESSAGES:
        return {"type": "error", "error": error}
    return {"error": error | {"param": None}}
