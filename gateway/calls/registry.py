"""The calls that a retry can join, and the memory that keeping their output takes.

With a key, any attempt joins. Without one, only an orphan that nobody has heard can be adopted, and
only once: two live calls are never merged. When the kept output outgrows its cap, the tenant that
holds the most gives up its oldest, so that no tenant can evict another's.
"""

from collections import Counter
from collections.abc import Callable

from gateway.calls.attempt import Caller
from gateway.calls.call import Call
from gateway.config.schema import Limits
from gateway.policy.reasons import Reason, Refused

ENTRY_BYTES = 4096  # what a kept call takes beside its output


class Registry:
    def __init__(self, limits: Limits, evict: Callable[[Call], None]) -> None:
        self.limits = limits
        self.keyed: dict[str, Call] = {}
        self.orphans: dict[str, dict[Call, None]] = {}
        self.bytes = 0
        self._evict = evict
        self._kept: dict[str, dict[Call, int]] = {}  # by tenant, oldest first
        self._bytes_of: Counter[str] = Counter()

    def find(self, caller: Caller) -> Call | None:
        if caller.key is None:
            return next(iter(self.orphans.get(caller.fingerprint, ())), None)
        if call := self.keyed.get(caller.key):
            check_same_request(call.request.caller.fingerprint, caller)
        return call

    def add(self, call: Call) -> None:
        """Make a call findable: from its start if it has a key, else from when it is orphaned."""
        caller = call.request.caller
        if caller.key:
            self.keyed[caller.key] = call
        else:
            self.orphans.setdefault(caller.fingerprint, {})[call] = None
        call.output.retained = True
        call.output.account()
        self._kept.setdefault(call.ticket.account.name, {})[call] = 0
        self.measure(call)

    def remove(self, call: Call) -> bool:
        """False if it was not here."""
        caller, tenant = call.request.caller, call.ticket.account.name
        if (size := self._kept.get(tenant, {}).pop(call, None)) is None:
            return False
        self._count(tenant, -size)
        if not self._kept[tenant]:
            del self._kept[tenant], self._bytes_of[tenant]
        if caller.key:
            del self.keyed[caller.key]
        else:
            del self.orphans[caller.fingerprint][call]
            if not self.orphans[caller.fingerprint]:
                del self.orphans[caller.fingerprint]
        call.output.retained = False
        call.output.account()
        return True

    def measure(self, call: Call) -> None:
        """Account for a kept call's output as it grows, and evict what no longer fits."""
        tenant, size = call.ticket.account.name, call.output.size + ENTRY_BYTES
        kept = self._kept[tenant]
        self._count(tenant, size - kept[call])
        kept[call] = size
        if call.output.size > self.limits.replay_call:
            self._evict(call)
        while self.bytes > self.limits.replay_total:
            largest = max(self._bytes_of, key=self._bytes_of.__getitem__)
            calls = self._kept[largest]
            self._evict(next((c for c in calls if c.ended), None) or next(iter(calls)))

    def _count(self, tenant: str, size: int) -> None:
        self.bytes += size
        self._bytes_of[tenant] += size


def check_same_request(fingerprint: str, caller: Caller) -> None:
    if fingerprint != caller.fingerprint:
        raise Refused.because(Reason.KEY_REUSED)
