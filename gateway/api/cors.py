"""Lets web pages from the policy's origins call the gateway."""

from gateway.config.schema import Cors
from gateway.http.message import Request
from gateway.wire.headers import Headers


def headers(request: Request, cors: Cors) -> Headers:
    if not cors.origins:
        return []
    origin, asked = request.headers.get("origin", ""), request.headers
    if not (origin.isascii() and origin and ("*" in cors.origins or origin in cors.origins)):
        return [("Vary", "Origin")]
    allowed = [("Vary", "Origin"), ("Access-Control-Allow-Origin", origin)]
    if request.method != "OPTIONS":
        return [*allowed, ("Access-Control-Expose-Headers", "*")]
    names = asked.get("access-control-request-headers", "")
    return [
        *allowed,
        ("Access-Control-Allow-Methods", "GET, POST, DELETE"),
        ("Access-Control-Allow-Headers", names if names.isascii() else ""),
        ("Access-Control-Max-Age", "600"),
    ]
