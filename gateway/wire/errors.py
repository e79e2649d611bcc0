"""Errors that engines report inside a 200, in every API's shape, and the status that each means."""

import re
from typing import Any

from gateway.policy.reasons import EngineError

MAX_MESSAGE = 500

_STATUSES = {
    # OpenAI's and Anthropic's types and codes, vLLM's and SGLang's exceptions, and TGI's kinds.
    400: """invalid_request_error invalid_request invalid_prompt bad_request badrequesterror
        validation context_length_exceeded exceed_context_size_error content_filter
        content_policy_violation invalid_image invalid_image_url failed_to_download_image
        template_error""",
    401: "authentication_error invalid_api_key",
    403: "permission_error",
    404: "not_found_error notfounderror model_not_found",
    413: "request_too_large",
    429: "rate_limit_error rate_limit_exceeded",
    503: "overloaded overloaded_error server_is_overloaded unavailable_error",
}
_STATUS_OF = {word: status for status, words in _STATUSES.items() for word in words.split()}
# On Messages, vLLM fails to parse its own chat error, and reports that failure, which quotes it.
_QUOTED_STATUS = re.compile(r"'code': ([45]\d\d)\}")
# TGI gives every error in a stream the status 422, so only its message tells them apart.
_TGI_STATUSES = (("Model is overloaded", 429), ("Request failed during generation", 500))


class InBandError(Exception):
    def __init__(self, error: object, kind: object = None, *, explicit: bool = False) -> None:
        """`error` is an object or a message. TGI gives its `kind` beside a message."""
        self.explicit = explicit
        """It came where SDKs look for an error: at the top of its document."""
        fields: dict[str, Any] = error if isinstance(error, dict) else {"message": error}
        message, code = str(fields.get("message") or "")[:MAX_MESSAGE], fields.get("code")
        kind = fields.get("type") or kind
        self.error = EngineError(
            message,
            kind[:MAX_MESSAGE] if isinstance(kind, str) else None,
            code[:MAX_MESSAGE] if isinstance(code, str) else _as_status(code),
        )
        self.status = _status(self.error, fields)
        """What the engine would have answered before the 200, if the error shows it."""


def aborted(how: object) -> InBandError:
    return InBandError(f"the engine stopped before the end of the reply: {how}")


def _status(error: EngineError, fields: dict[str, Any]) -> int | None:
    if "http_status_code" in fields:
        for beginning, status in _TGI_STATUSES:
            if error.message.startswith(beginning):
                return status
    for name in ("code", "http_status_code", "status_code", "status"):
        if stated := _as_status(fields.get(name)):
            return stated
    for word in (error.code, error.type):
        if meant := _STATUS_OF.get(str(word).lower()):
            return meant
    if error.type == "internal_error" and (quoted := _QUOTED_STATUS.search(error.message)):
        return int(quoted[1])
    return 503 if error.type is None and "overloaded" in error.message.lower() else None


def _as_status(value: object) -> int | None:
    is_status = isinstance(value, int | str) and re.fullmatch(r"[45]\d\d", str(value), re.ASCII)
    return int(str(value)) if is_status else None
