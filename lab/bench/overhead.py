"""`tidegate-lab overhead`: the chosen cases, each group of them on a fresh rig."""

import shutil
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console

from lab.bench import cost, latency, scale
from lab.bench.cost import Effort
from lab.bench.figures import Figures, Findings
from lab.bench.rig import Rig, cores, fresh_rig
from lab.errors import LabError

type Group = Callable[[Rig, Effort], Awaitable[Figures]]

_ALONE: dict[str, Group] = {
    "idle": scale.idle,
    "streams": scale.open_streams,
    "queue": scale.queued_calls,
    "queue-operation": scale.queue_operation,
    "features": latency.features,
}
CASES = (*cost.CASES, *cost.VARIANTS, *_ALONE)
_PROGRAMS = {arm: arm for arm in cost.ARMS if arm not in ("tidegate", "relay")}
_PROGRAMS["redis"] = "redis-server"


async def overhead(
    cases: Sequence[str], arms: Sequence[str], effort: Effort, folder: Path, console: Console
) -> Findings:
    """A group that fails is reported, and the others still run."""
    if shutil.which("wrk") is None:
        raise LabError("the load comes from wrk: install it")
    findings = Findings(
        f"The proxy alone on core {cores()[0]}. Medians and ranges of {effort.rounds} interleaved "
        f"samples, each about {effort.seconds:g} s of load."
    )

    def installed(names: Sequence[str]) -> list[str]:
        missing = [n for n in names if n in _PROGRAMS and not shutil.which(_PROGRAMS[n])]
        findings.warnings += [f"Skipped {n}: {_PROGRAMS[n]} is not on PATH." for n in missing]
        return [name for name in names if name not in missing]

    groups: dict[str, Group] = {}
    if (compared := [case for case in cost.CASES if case in cases]) and (arms := installed(arms)):
        groups[", ".join(compared)] = partial(cost.against_peers, cases=compared, arms=arms)
    if variants := installed([case for case in cost.VARIANTS if case in cases]):
        groups[", ".join(variants)] = partial(cost.against_itself, variants=variants)
    groups |= {case: group for case, group in _ALONE.items() if case in cases}
    for name, group in groups.items():
        console.print(f"Measuring {name}")
        try:
            async with fresh_rig(folder / "logs") as rig:
                findings.figures.append(await group(rig, effort))
        except LabError as error:
            findings.warnings.append(f"No figures for {name}: {error}")
            findings.failed = True
    return findings
