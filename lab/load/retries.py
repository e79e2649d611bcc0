"""When the OpenAI Python SDK tries again, and after how long (`openai/_base_client.py`)."""

from collections.abc import Mapping
from contextlib import suppress

from gateway.policy.refusals import MAX_RETRY_AFTER

_LONGEST_HINT = 120  # seconds; the SDK gives up rather than wait longer
_BACKOFF_CAP = 16  # times the first pause: 0.5 s and 8 s in the SDK


def pause_before_retry(
    status: int | None,
    headers: Mapping[str, str],
    retries: int,
    backoff: float,
    chance: float,
    speedup: float = 1,
) -> float | None:
    """Seconds to wait, or None to give up. No status means a timeout or a broken connection."""
    hint = _hint(headers)
    retried = status is None or status in (408, 409, 429) or status >= 500
    retried = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retried)
    if not retried or hint > _LONGEST_HINT:
        return None
    if hint > 0:  # a server counts on the wall clock, but its own ceiling must not be multiplied
        return min(hint * speedup, max(hint, MAX_RETRY_AFTER))
    return backoff * min(1 << retries, _BACKOFF_CAP) * (1 - chance / 4)


def _hint(headers: Mapping[str, str]) -> float:
    """Unlike the SDK it reads no HTTP date, and backs off as if there were no hint."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return float(headers[name]) * unit
    return 0
