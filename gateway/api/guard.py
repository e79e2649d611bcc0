"""Who may use the admin listener: the holder of its token, and never another site's page."""

import base64
import binascii
import hmac
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from yarl import URL

from gateway.config.addresses import is_loopback
from gateway.config.schema import Admin

_SAFE_PAGE = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def guard(settings: Callable[[], Admin]) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        token = settings().token
        if _from_another_site(request) or not (token or _addressed_to_loopback(request)):
            return web.json_response({"error": "not for other sites' pages"}, status=403)
        if token and not hmac.compare_digest(
            _presented(request), token.get_secret_value().encode()
        ):
            challenge = {"WWW-Authenticate": 'Basic realm="Tidegate: the token is the password"'}
            problem = {"error": "the admin token is missing or wrong"}
            return web.json_response(problem, status=401, headers=challenge)
        response = await handler(request)
        response.headers.update(_SAFE_PAGE)
        return response

    return check


def _from_another_site(request: web.Request) -> bool:
    """Following a link to the dashboard is fine: the other site cannot read what is shown."""
    headers = request.headers
    if (origin := headers.get("Origin")) and origin.partition("://")[2] != request.host:
        return True
    link = request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
    return headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and not link


def _addressed_to_loopback(request: web.Request) -> bool:
    """A site can point its own name at 127.0.0.1, but its requests then carry that name."""
    try:
        return is_loopback(URL(f"//{request.host}").host or "")
    except ValueError:
        return False


def _presented(request: web.Request) -> bytes:
    """A bearer token, or the password that a browser asked its user for."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return value.encode(errors="replace") if scheme.lower() == "bearer" else b""
    try:
        return base64.b64decode(value).partition(b":")[2]
    except binascii.Error, ValueError:
        return b""
