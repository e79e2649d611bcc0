"""Catches a replica that answers, but differently: another template, quantisation or default.

Greedy output can differ once by chance, since batching changes the rounding. So a replica is only
flagged after several rounds in a row, and it is never taken out of the pool for it.
"""

import asyncio
import logging
from collections import Counter
from time import monotonic

from gateway.config.schema import Canary as Settings
from gateway.policy.health import State
from gateway.upstream.member import Member

log = logging.getLogger(__name__)

STRIKES = 3
ANSWER_WITHIN = 60.0


class Canary:
    """For one pool."""

    def __init__(self) -> None:
        self._asked: set[Member] = set()
        self._next_round = 0.0
        self._agreed: str | None = None

    async def check(self, members: list[Member], settings: Settings) -> None:
        """Run a round if one is due, a replica has joined, or one is in doubt."""
        up = {member for member in members if member.replica.state is State.UP}
        doubt = any(0 < member.canary_strikes < STRIKES for member in up)
        due = monotonic() >= self._next_round or doubt or not up <= self._asked
        self._asked = up
        if not due:
            return
        self._next_round = monotonic() + settings.interval
        answers = await asyncio.gather(*(_ask(member, settings) for member in up))
        votes = Counter(answer for answer in answers if answer is not None).most_common()
        leaders = [answer for answer, count in votes if count == votes[0][1]]
        if self._agreed not in leaders:  # a tie goes to the incumbent; without one, all are suspect
            self._agreed = leaders[0] if len(leaders) == 1 else None
        for member, answer in zip(up, answers, strict=True):
            if answer is not None and answer != self._agreed:
                _strike(member)
            elif answer is not None or member.canary_strikes < STRIKES:  # silence clears no flag
                member.canary_strikes = 0


def _strike(member: Member) -> None:
    member.canary_strikes += 1
    if member.canary_strikes == STRIKES:
        log.warning("%s answers the canary differently from its pool", member.replica.url)


async def _ask(member: Member, settings: Settings) -> str | None:
    names = {model.id for model in member.models}  # a lone pool's name need not be one of them
    request = {
        "model": min(names) if names and member.pool.name not in names else member.pool.name,
        "messages": [{"role": "user", "content": settings.prompt}],
        "temperature": 0,
        "max_tokens": settings.max_tokens,
    }
    match await member.post("/v1/chat/completions", request, [], ANSWER_WITHIN):
        case {"choices": [{"message": dict(message)}, *_]}:
            return repr(
                [message.get(part) for part in ("reasoning", "reasoning_content", "content")]
            )
    return None
