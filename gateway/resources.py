"""This process's budgets, sized from the policy and from what the system allows."""

import asyncio
import contextlib
import os
import resource
from pathlib import Path

from gateway.config.schema import Policy
from gateway.http.client import SOCKETS
from gateway.http.listener import Peer
from gateway.policy.budget import Budget, OnEvict
from gateway.policy.descriptors import Connections, allot
from gateway.policy.reasons import Reason, Refusal

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Resources:
    def __init__(self, workers: int) -> None:
        self.memory = Budget(Reason.MEMORY_FULL, "limits.memory", _soon)
        """Bytes, from a request's first to its reply's last."""
        self.uploads = Budget(Reason.UPLOADS_FULL, "limits.uploads", _soon)
        """The part of them that is still arriving."""
        self.attempts = Budget(Reason.CONNECTIONS_FULL, "attempts allowed by `ulimit -n`", _soon)
        """Open attempts, and calls that have outlived theirs."""
        self.connections = Connections[Peer](0)
        self._memory_cap = min(_machine_memory() // workers, _soft_limit(resource.RLIMIT_AS))

    def configure(self, policy: Policy, replicas: int) -> None:
        self.memory.limit = policy.memory_limit(self._memory_cap)
        self.uploads.limit = max(policy.limits.uploads, policy.limits.body)
        allotment = allot(_soft_limit(resource.RLIMIT_NOFILE), replicas)
        self.attempts.limit, self.connections.limit, SOCKETS.limit = allotment


def _soon(on_evict: OnEvict, refusal: Refusal) -> None:
    asyncio.get_running_loop().call_soon(on_evict, refusal)


def _soft_limit(kind: int) -> int:
    soft, _ = resource.getrlimit(kind)
    return 2**63 if soft == resource.RLIM_INFINITY else soft


def _machine_memory() -> int:
    """Or the container's, if that is less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or `max`
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
