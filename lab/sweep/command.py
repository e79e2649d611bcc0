"""`tidegate-lab sweep`: from options to a survey, and from there to a report and a policy."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import TypeAdapter, ValidationError
from typer import Argument, Option

from lab.errors import LabError
from lab.options import base_url
from lab.scenario.schema import Pause
from lab.sweep.probe import Probe, Size
from lab.sweep.survey import survey
from lab.sweep.walls import Goal
from lab.terminal import plain_console, publish, until_stopped
lazy from lab.sweep.plot import envelope  # matplotlib takes a while to import

SHAPES = ("128x64", "512x128", "1536x256")  # the largest fits a context of 2,048


def sweep(
    url: Annotated[str, Argument(help="An OpenAI-compatible engine. The sweep overloads it.")],
    shape: Annotated[
        list[str] | None, Option(help=f"PROMPTxOUTPUT; repeatable. Default: {' '.join(SHAPES)}.")
    ] = None,
    ttft: Annotated[str, Option(help="Objective: time to the first token.")] = "1s",
    tpot: Annotated[str, Option(help="Objective: time per later token.")] = "50ms",
    cost_per_hour: Annotated[float | None, Option(min=0, help="Of this engine.")] = None,
    max_concurrency: Annotated[int, Option(min=1, max=8192, help="Go no higher.")] = 512,
    seconds: Annotated[float, Option(min=0, help="The least time for each step.")] = 3,
    model: Annotated[str | None, Option(help="Default: the first that the engine lists.")] = None,
    api_key: Annotated[str, Option(envvar="ENGINE_KEY", help="The engine's key.")] = "",
    out: Annotated[Path, Option(help="Folder for the report.")] = Path("results/sweep"),
) -> None:
    """Find how many calls at once an engine can usefully take."""
    sizes = [_size(text) for text in shape or SHAPES]
    goal = Goal(_pause("--ttft", ttft), _pause("--tpot", tpot))
    if not api_key.isprintable():
        raise LabError("--api-key has a character that cannot go in a header")
    out.mkdir(parents=True, exist_ok=True)
    console = plain_console()
    probe = until_stopped(Probe.connect(base_url(url), model, api_key, seconds))
    found = until_stopped(survey(probe, sizes, goal, max_concurrency, cost_per_hour, console))
    policy, figures = found.policy(), {"Envelope": envelope(found)}
    (out / "policy.yaml").write_text(policy, encoding="utf-8")
    publish(console, out, "Capacity sweep", found, [*found.tables()], figures, policy)


def _size(text: str) -> Size:
    if match := re.fullmatch(r"([1-9][0-9]{0,5})x([1-9][0-9]{0,5})", text):
        return Size(int(match[1]), int(match[2]))
    raise LabError(f"--shape {text}: expected prompt and output tokens, such as 512x128")


def _pause(option: str, text: str) -> float:
    try:
        return TypeAdapter[float](Pause).validate_python(text)
    except ValidationError:
        raise LabError(f"{option} {text}: expected a duration, such as 50ms or 1.5s") from None
