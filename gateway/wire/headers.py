"""Which headers cross the gateway, in each direction."""

type Fields = dict[str, str]
"""Headers that have arrived, by their names in lower case. Repeats are joined with commas."""
type Headers = list[tuple[str, str]]
"""Headers to send."""

CREDENTIALS = ("authorization", "x-api-key", "api-key")
BILLING = ("openai-organization", "openai-project")
"""They choose among the accounts of the key that they come with."""
_HOP_BY_HOP = {
    *("connection", "proxy-connection", "keep-alive", "te", "trailer", "transfer-encoding"),
    *("upgrade", "proxy-authenticate", "proxy-authorization", "content-length", "x-request-id"),
    "request-id",
}
_KEPT_FROM_REPLICAS = _HOP_BY_HOP | {
    *CREDENTIALS,
    *("origin", "cookie", "host", "expect", "content-encoding", "accept-encoding"),
    "idempotency-key",
    "x-conversation-id",  # with it, llama.cpp keeps generating after a disconnect
    "x-data-parallel-rank",
    "endpoint-load-metrics-format",
}
_CONTROL_PREFIXES = (
    *("x-vllm-", "x-sgl-", "x-sglang-", "x-sglext-", "x-smg-", "x-override-", "x-tidegate-"),
    *("x-dynamo-", "x-prefiller-", "x-gateway-"),  # of the routers that may stand before an engine
)
_KEPT_FROM_CLIENTS = _HOP_BY_HOP | {"date", "server", "set-cookie", "idempotent-replayed"}


def for_replica(headers: Fields) -> Headers:
    return _without(headers, _KEPT_FROM_REPLICAS, _CONTROL_PREFIXES)


def credentials(headers: Fields) -> Headers:
    return [(name, headers[name]) for name in CREDENTIALS if headers.get(name, "\xff").isascii()]


def for_client(headers: Fields) -> Headers:
    """An engine's CORS headers are dropped too: the gateway's policy decides who may call."""
    return _without(headers, _KEPT_FROM_CLIENTS, ("access-control-", "x-tidegate-"))


def _without(headers: Fields, names: set[str], prefixes: tuple[str, ...]) -> Headers:
    if (hop := headers.get("connection", "keep-alive")) != "keep-alive":
        names = names.union(map(str.strip, hop.lower().split(",")))
    return [
        (name, value)
        for name, value in headers.items()
        if name not in names
        and not name.startswith(prefixes)
        and (value.isascii() or value.isprintable())  # bytes that are not UTF-8 cannot be stored
    ]
