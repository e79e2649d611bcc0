"""Turning a pool's `replicas` into addresses: a `dns+` name stands for all that it resolves to."""

import asyncio
import logging
import socket

from yarl import URL

from gateway.config.addresses import DISCOVER

log = logging.getLogger(__name__)

INTERVAL = 2.0

type Addresses = dict[str, str | None]
"""Replicas' URLs, each with the HOST:PORT under which it was discovered, if it was."""


class Discovery:
    def __init__(self) -> None:
        self._found: dict[str, Addresses] = {}

    def addresses(self, entries: tuple[str, ...]) -> Addresses:
        found: Addresses = {}
        for entry in entries:
            found |= self._found.get(entry, {}) if entry.startswith(DISCOVER) else {entry: None}
        return found

    async def refresh(self, entries: set[str]) -> None:
        names = [entry for entry in entries if entry.startswith(DISCOVER)]
        results = await asyncio.gather(*map(self._resolve, names))
        self._found = dict(zip(names, results, strict=True))

    async def _resolve(self, entry: str) -> Addresses:
        """A failed look-up changes nothing: addresses that have really gone fail their probes."""
        url = URL(entry.removeprefix(DISCOVER))
        try:
            async with asyncio.timeout(INTERVAL):
                records = await lookup(url.host or "", url.port or 0)
        except (OSError, UnicodeError) as error:  # the latter for a name that DNS cannot hold
            if entry not in self._found:
                log.warning("%s does not resolve: %s", url.host, error)
            return self._found.get(entry, {})
        # A host with both kinds of address is one replica, not two.
        addresses = {address for address in records if ":" not in address} or set(records)
        host = url.host_port_subcomponent
        return {str(url.with_host(address)).rstrip("/"): host for address in sorted(addresses)}


async def lookup(host: str, port: int) -> list[str]:
    records = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(record[4][0]) for record in records]
