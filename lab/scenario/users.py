"""The calls of closed-loop users. Each has a seed of its own, so its calls come in the same order
in every arm, however quickly they are answered.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from random import Random

from lab.scenario.call import Call, Passage
from lab.scenario.draw import CallSource
from lab.scenario.schema import SYNTHETIC, Scenario, Sessions
from lab.traces import synthetic
from lab.traces.sessions import Session, read_sessions, runs

type User = Iterator[Call]  # without end


def users(scenario: Scenario, group: str, seed: int, salt: str) -> list[User]:
    tenant = scenario.tenants[group]
    count, members = tenant.users or 0, tenant.members(group)
    alone = scenario.model_copy(update={"tenants": {group: tenant.model_copy(update={"count": 1})}})
    shuffled = _runs(tenant.sessions, Random(f"{seed}/{group}")) if tenant.sessions else []

    def user(number: int) -> User:
        source = CallSource(alone, f"{seed}/{group}/{number}", salt)
        for turn in itertools.count(number, count):  # users are dealt the runs like cards
            if shuffled:
                calls = _replayed(source, group, shuffled[turn % len(shuffled)], salt)
            else:
                calls = [source.draw(group, None)]
            for call in calls:
                call.user, call.tenant = number, members[number % len(members)]
                call.key = call.key and f"{call.key}-{number}"
                yield call

    return [user(number) for number in range(count)]


def _runs(settings: Sessions, rng: Random) -> list[Session]:
    drawn = settings.trace == SYNTHETIC
    found = runs(
        synthetic.sessions(rng) if drawn else read_sessions(Path(settings.trace)), settings
    )
    rng.shuffle(found)
    return found


def _replayed(source: CallSource, group: str, run: Session, salt: str) -> list[Call]:
    """A turn repeats as much of the last as was recorded, and adds a reply and a question."""
    calls: list[Call] = []
    for turn in run:
        if calls:
            last = calls[-1]
            kept = _first(turn.reused, (*last.history, last.question))
            reply = min(last.output, (turn.input - turn.reused) // 2)
            history = (*kept, Passage("assistant", "", reply))
        else:
            history = (Passage("system", salt + group, turn.reused),)
        prompt = turn.input - sum(passage.tokens for passage in history)
        call = source.traced(group, history, max(prompt, 1), turn.output)
        call.pause, call.session = turn.pause, calls[0].id if calls else call.id
        calls.append(call)
    calls[-1].ends_session = True
    return calls


def _first(tokens: int, passages: tuple[Passage, ...]) -> Iterator[Passage]:
    for passage in passages:
        if passage.tokens > tokens:
            yield Passage(passage.role, passage.opening, tokens)
            return
        yield passage
        tokens -= passage.tokens
