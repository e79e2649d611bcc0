"""Who is calling, and which call an attempt is for. Only hashes leave this file."""

import hashlib
import math
from itertools import repeat

from xxhash import xxh3_128

from gateway.calls.attempt import Caller
from gateway.config.schema import ANONYMOUS, Policy
from gateway.config.tenants import hash_key
from gateway.http.message import Request
from gateway.policy.reasons import Reason, Refused
from gateway.wire.headers import Fields

MAX_KEY = 255
MAX_PARTS = 10_000  # of a form whose retry is recognised, which bounds the work
_SHAPE_OUTPUT = (
    *("accept", "anthropic-version", "anthropic-beta"),
    *("openai-beta", "openai-organization", "openai-project"),
)


def authenticate(headers: Fields, policy: Policy) -> tuple[str, str]:
    """The caller's tenant, and the hash of its credential."""
    authorization, api_key = headers.get("authorization", ""), headers.get("x-api-key", "")
    azure_key = headers.get("api-key", "")
    if not policy.tenants:  # stored results are found by this hash, so its old form must hold
        return ANONYMOUS, hash_key(f"{authorization}\n{api_key}{azure_key and '\n'}{azure_key}")
    scheme, _, bearer = authorization.partition(" ")
    for key in (bearer.strip() if scheme.lower() == "bearer" else "", api_key, azure_key):
        if key and (tenant := policy.tenant_by_key.get(credential := hash_key(key))):
            return tenant, credential
    raise Refused.because(Reason.UNAUTHORIZED)


def identify(request: Request, credential: str, body: bytes) -> Caller:
    headers = request.headers
    kind, _, boundary = headers.get("content-type", "").partition("boundary=")
    # A form gets a new boundary with each attempt.
    content = _hash_form(body, boundary) if kind.startswith("multipart/") else xxh3_128(body)
    shape = "\n".join([request.method, kind, *map(headers.get, _SHAPE_OUTPUT, repeat(""))])
    # The fast hash covers the bulk. A collision in it is between one caller's own requests.
    fingerprint = _digest(credential, request.target, shape, content.hexdigest())
    key = headers.get("idempotency-key")
    if key is not None:
        if len(key) > 1 and key[0] == key[-1] == '"':
            key = key[1:-1].replace('\\"', '"').replace("\\\\", "\\")
        if not 0 < len(key) <= MAX_KEY:
            problem = f"an Idempotency-Key has 1 to {MAX_KEY} characters"
            raise Refused.because(Reason.INVALID_REQUEST, problem)
        key = _digest(credential, request.path, key)
    count = headers.get("x-stainless-retry-count", "")
    retries = int(count) if count.isdecimal() and len(count) < 5 else None
    if timeout := _seconds(headers.get("x-stainless-read-timeout")):
        return Caller(fingerprint, key, retries, timeout, timeout)
    timeout = _seconds(headers.get("x-stainless-timeout"))  # Node rounds it down to whole seconds
    return Caller(fingerprint, key, retries, timeout, timeout and timeout + 1)


def _hash_form(body: bytes, boundary: str) -> xxh3_128:
    """Without its boundaries, and without a copy."""
    digest, view, start = xxh3_128(), memoryview(body), 0
    delimiter = b"--" + _bytes(boundary.strip('"'))
    for _ in range(MAX_PARTS):
        if (at := body.find(delimiter, start)) < 0:
            break
        digest.update(view[start : at + 2])
        start = at + len(delimiter)
    digest.update(view[start:])
    return digest


def _seconds(text: str | None) -> float | None:
    """SDKs also send `0`, `None` and `NOT_GIVEN`. More than a day is as good as none."""
    try:
        seconds = float(text) if text else math.nan
    except ValueError:
        return None
    return seconds if 0 < seconds < 86400 else None


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _digest(*parts: str) -> str:
    return hashlib.sha256(_bytes("\0".join(parts))).hexdigest()[:32]
