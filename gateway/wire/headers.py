"""Which headers cross the gateway, in each direction."""

from multidict import MultiMapping

Headers = list[tuple[str, str]]

CREDENTIALS = ("authorization", "x-api-key")
_HOP_BY_HOP = {
    *("connection", "proxy-connection", "keep-alive", "te", "trailer", "transfer-encoding"),
    *("upgrade", "proxy-authenticate", "proxy-authorization", "content-length", "x-request-id"),
}
_KEPT_FROM_REPLICAS = _HOP_BY_HOP | {
    *CREDENTIALS,
    *("api-key", "cookie", "host", "expect", "content-encoding", "accept-encoding"),
    "idempotency-key",
    "x-conversation-id",  # with it, llama.cpp keeps generating after a disconnect
    "x-data-parallel-rank",
    "endpoint-load-metrics-format",
}
_CONTROL_PREFIXES = ("x-vllm-", "x-sglang-", "x-smg-", "x-tidegate-")
_KEPT_FROM_CLIENTS = _HOP_BY_HOP | {"date", "server", "set-cookie", "idempotent-replayed"}


def for_replica(headers: MultiMapping[str]) -> Headers:
    return _without(headers, _KEPT_FROM_REPLICAS, _CONTROL_PREFIXES)


def credentials(headers: MultiMapping[str]) -> Headers:
    return [(name, headers[name]) for name in CREDENTIALS if headers.get(name, "\xff").isascii()]


def for_client(headers: MultiMapping[str]) -> Headers:
    """An engine's CORS headers are dropped too: the gateway's policy decides who may call."""
    return _without(headers, _KEPT_FROM_CLIENTS, ("access-control-", "x-tidegate-"))


def _without(headers: MultiMapping[str], names: set[str], prefixes: tuple[str, ...]) -> Headers:
    if "Connection" in headers:
        named = ",".join(headers.getall("Connection")).lower().split(",")
        names = names.union(map(str.strip, named))
    return [
        (str(name), value)
        for name, value in headers.items()
        if (lower := name.lower()) not in names
        and not lower.startswith(prefixes)
        and (value.isascii() or value.isprintable())  # bytes that are not UTF-8 cannot be re-sent
    ]
