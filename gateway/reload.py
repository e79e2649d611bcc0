"""Reloads the policy when its file changes, or when asked to. A bad edit changes nothing.

The file is polled through its path, which follows an editor's rename and Kubernetes' symlink swap
alike, and works on the bind mounts and network volumes where change events do not arrive.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from gateway.config.document import DocumentError, load
from gateway.config.schema import Policy
from gateway.core import Core
from gateway.telemetry import families as m

log = logging.getLogger(__name__)

POLL = 0.2


class Reloader:
    def __init__(self, path: Path, core: Core, apply: Callable[[Policy], None]) -> None:
        self.asked = asyncio.Event()
        self._path = path
        self._core = core
        self._apply = apply

    async def run(self) -> None:
        loaded = seen = self._stamp()
        with contextlib.suppress(Exception):  # it may have changed while the gateway started
            if await asyncio.to_thread(load, self._path, Policy) != self._core.policy:
                self.asked.set()
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.asked.wait(), POLL)
            before, seen = seen, self._stamp()
            # A file that is still being written may be valid, and lack half its tenants.
            if self.asked.is_set() or seen == before != loaded:
                self.asked.clear()
                loaded = seen
                await self._reload()

    async def _reload(self) -> None:
        core = self._core
        try:
            policy = await asyncio.to_thread(load, self._path, Policy)
            fixed, running = _fixed_at_start(policy), _fixed_at_start(core.policy)
            if changed := [name for name in fixed if fixed[name] != running[name]]:
                raise DocumentError(
                    f"{self._path}: a change of {', '.join(changed)} needs a restart"
                )
            self._apply(policy)
        except Exception as error:  # no edit may take a running gateway down
            worded = isinstance(error, DocumentError | OSError)  # others may quote a secret
            core.policy_error = str(error) if worded else f"{self._path}: {type(error).__name__}"
            log.error("the last good policy stays in force: %s", core.policy_error)
        else:
            core.policy_error = None
            log.info("reloaded %s", self._path)
        core.tally.samples[m.RELOADS]["failed" if core.policy_error else "ok",] += 1

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            stat = self._path.stat()
        except OSError:
            return None
        return (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _fixed_at_start(policy: Policy) -> dict[str, object]:
    return {
        "listen": policy.listen,
        "admin.listen": policy.admin.listen,
        "tls": policy.tls is None,
        "admin.tls": policy.admin.tls is None,
        "redis": policy.redis,
        "tracing": policy.tracing,
    }
