"""Addresses in a policy: where to listen, and where the replicas are."""

import ipaddress
from typing import Annotated

from pydantic import AfterValidator
from yarl import URL

DISCOVER = "dns+"
"""Before a replica's URL: every address that its host name resolves to is a replica."""


def split_listen(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("should be HOST:PORT, such as 127.0.0.1:8080")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def replica_url(text: str) -> str:
    """The URL that `/v1`, `/health` and `/metrics` sit under, however it was written."""
    text = text.strip()
    marker = DISCOVER if text.startswith(DISCOVER) else ""
    text = text.removeprefix(marker)
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or " " in text:
        raise ValueError("should be a URL, such as http://127.0.0.1:9001")
    if url.user or url.password or url.query_string or url.fragment:
        raise ValueError("should have no credentials or query: the pool's `api_key` holds the key")
    return marker + str(url).rstrip("/").removesuffix("/v1")


def _checked(address: str) -> str:
    split_listen(address)
    return address


Listen = Annotated[str, AfterValidator(_checked)]
ReplicaUrl = Annotated[str, AfterValidator(replica_url)]
