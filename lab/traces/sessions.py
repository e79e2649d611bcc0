"""Traces of agents' sessions: a CSV row for each turn, with what it repeats of the one before."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from lab.errors import LabError
from lab.scenario.schema import Sessions
from lab.traces.table import Column, read_table, seconds, tokens

MAX_TURNS = 1_000_000  # the whole trace is held in memory, at about 200 bytes a turn
_BLOCK = 64  # `reused_tokens` is rounded down to this


class Turn(NamedTuple):
    input: int
    reused: int  # the prefix that it shares with the input of the turn before
    output: int
    pause: float  # between the reply to the turn before, and this one


type Session = list[Turn]


def read_sessions(path: Path) -> list[Session]:
    layout = (
        Column("session", str, "a name"),
        *map(tokens, ("input_tokens", "reused_tokens", "output_tokens")),
        seconds("think_seconds"),
    )
    sessions: dict[str, Session] = defaultdict(list)
    for count, (line, (name, *values)) in enumerate(read_table(path, layout)):
        if count == MAX_TURNS:
            raise LabError(f"{path}:{line}: more than {MAX_TURNS:,} turns")
        turn = Turn(*values)
        if turn.reused > turn.input:
            raise LabError(f"{path}:{line}: reused_tokens is more than input_tokens")
        sessions[name].append(turn)
    return list(sessions.values())


def runs(sessions: Iterable[Session], settings: Sessions) -> list[Session]:
    """The sessions, cut into runs of consecutive turns, and clipped and scaled as is asked."""
    found = [
        [_scaled(turn, before, settings) for before, turn in zip((None, *run), run, strict=False)]
        for session in sessions
        for run in batched(session, settings.turns, strict=False)
        if len(run) == settings.turns and all(turn.input <= settings.max_input for turn in run)
    ]
    if not found:
        raise LabError(
            f"{settings.trace}: no session has {settings.turns} turns in a row of at most "
            f"{settings.max_input:,} tokens; change 'turns' or 'max_input'"
        )
    return found


def _scaled(turn: Turn, before: Turn | None, settings: Sessions) -> Turn:
    if before is None:  # a run begins with nothing cached but what every session shares
        reused = min(settings.shared_prefix, turn.input)
    else:
        reused = before.input if before.input - turn.reused < _BLOCK else turn.reused
    return Turn(
        input=round(turn.input / settings.divide_input),
        reused=round(reused / settings.divide_input),
        output=max(1, round(min(turn.output, settings.max_output) / settings.divide_output)),
        pause=min(turn.pause, settings.max_pause) / settings.divide_pause,
    )
