"""Values that several commands take."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from lab.errors import LabError


def base_url(url: str) -> str:
    """A server's root, whether or not it was given with the `/v1` that SDKs want."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise LabError(f"'{url}' is not a URL such as http://127.0.0.1:8080")
    return url.rstrip("/").removesuffix("/v1")


def chosen(kind: str, names: list[str] | None, known: Sequence[str]) -> list[str]:
    """All that are known, unless some are named."""
    for name in set(names or []) - set(known):
        raise LabError(f"there is no {kind} '{name}'; the {kind}s are: {', '.join(known)}")
    return list(dict.fromkeys(names or known))
