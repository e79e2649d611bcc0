"""Reloads the policy when its file changes, or when asked to. A bad edit changes nothing.

The file is polled through its path, which follows an editor's rename and Kubernetes' symlink swap
alike, and works on the bind mounts and network volumes where change events do not arrive. A load
that failed is tried again, since the cause may pass: no descriptors, a certificate not yet written.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from gateway.config.document import DocumentError, load
from gateway.config.schema import Policy
from gateway.core import Core
from gateway.last_good import LastGood
from gateway.telemetry import families as m

log = logging.getLogger(__name__)

POLL = 0.2
RETRY = 1.0
RETRY_SHARE = 0.05  # of the time, at most, goes to parsing a large file that stays bad


class Reloader:
    def __init__(
        self, path: Path, core: Core, apply: Callable[[Policy], None], shared: LastGood | None
    ) -> None:
        """`shared` is what the workers have in common, if there are several."""
        self.asked = asyncio.Event()
        self._path = path
        self._core = core
        self._apply = apply
        self._shared = shared
        self._loaded = self._stamp()
        self._retry_at = math.inf

    async def catch_up(self) -> None:
        """Before serving: the file may have changed since this process's policy was read."""
        if self._path.is_file() or not self._path.exists():  # a pipe can be read only once
            await self._reload(requested=False)

    async def run(self) -> None:
        seen = self._loaded
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.asked.wait(), POLL)
            before, seen = seen, self._stamp()
            # A file that is still being written may be valid, and lack half its tenants.
            settled = seen == before
            requested = self.asked.is_set() or (settled and seen != self._loaded)
            if requested or (settled and monotonic() >= self._retry_at):
                self.asked.clear()
                self._loaded = seen
                await self._reload(requested=requested)

    async def _reload(self, *, requested: bool) -> None:
        """A try that nobody requested is reported only if it has another outcome than the last."""
        core, started = self._core, monotonic()
        policy, error = core.policy, core.policy_error
        try:
            await self._load(force=requested or error is not None)
        except Exception as cause:  # no edit may take a running gateway down
            worded = isinstance(cause, DocumentError | OSError)  # others may quote a secret
            core.policy_error = str(cause) if worded else f"{self._path}: {type(cause).__name__}"
            self._retry_at = started + max(RETRY, (monotonic() - started) / RETRY_SHARE)
            await self._follow_siblings()
        else:
            core.policy_error, self._retry_at = None, math.inf
        if requested or core.policy is not policy or core.policy_error != error:
            if core.policy_error:
                log.error("the last good policy stays in force: %s", core.policy_error)
            else:
                log.info("reloaded %s", self._path)
            core.tally.samples[m.RELOADS]["failed" if core.policy_error else "ok",] += 1

    async def _load(self, *, force: bool) -> None:
        """`force` applies even an unchanged policy, which reads its certificates again."""
        read_at = monotonic()
        policy = await asyncio.to_thread(load, self._path, Policy)
        fixed, running = _fixed_at_start(policy), _fixed_at_start(self._core.policy)
        if changed := [name for name in fixed if fixed[name] != running[name]]:
            raise DocumentError(f"{self._path}: a change of {', '.join(changed)} needs a restart")
        if force or policy != self._core.policy:
            self._apply(policy)
            if self._shared:
                await asyncio.to_thread(self._shared.save, policy, read_at)

    async def _follow_siblings(self) -> None:
        """Another worker may have seen a good edit that this one missed."""
        if (
            self._shared
            and (policy := await asyncio.to_thread(self._shared.load)) != self._core.policy
        ):
            with contextlib.suppress(OSError):  # its certificates: the next try reads them again
                self._apply(policy)

    def _stamp(self) -> list[tuple[int, ...] | None]:
        """Of the policy, and of the certificates that it names, which are renewed on their own."""
        policy, paths = self._core.policy, [self._path]
        paths += (pool.ca for pool in policy.pools.values() if pool.ca)
        for tls in filter(None, (policy.tls, policy.admin.tls)):
            paths += (tls.cert, tls.key)
        return [_stamp(path) for path in paths]


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        stat = path.stat()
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
