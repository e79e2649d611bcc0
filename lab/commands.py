"""The commands of `tidegate-lab`: options in, tables and files out."""

import asyncio
import io
import re
import signal
import sys
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

import msgspec
import typer
import uvloop
from pydantic import TypeAdapter, ValidationError
from rich.console import Console
from typer import Argument, Option

from gateway.config.document import DocumentError
from lab import up as demo
from lab.bench import cost
from lab.bench import engine as engine_bench
from lab.bench import overhead as overhead_bench
from lab.bench.figures import Findings
from lab.drill.session import Drill
from lab.drill.stage import Target
from lab.errors import LabError
from lab.load.loops import allow_many_sockets
from lab.report.tables import Table, tables
from lab.scenario import catalog
from lab.scenario.schema import Arm, Pause, Scenario
from lab.scenario.variants import resized, with_settings
from lab.sweep.probe import Probe, Size
from lab.sweep.survey import survey
from lab.sweep.walls import Goal

SHAPES = ("128x64", "512x128", "1536x256")  # the largest fits a context of 2,048
T = TypeVar("T")
app = typer.Typer(
    help="Local fleets, overload drills, capacity sweeps and benchmarks.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _console() -> Console:
    """Users' text is never markup, and a table that goes to a file is not squeezed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (LabError, DocumentError, OSError) as error:
        raise SystemExit(f"tidegate-lab: {error}") from None


def _until_stopped(work: Coroutine[Any, Any, T]) -> T:
    """Run `work`, which Ctrl-C, SIGTERM and a closed terminal all cancel."""

    async def guarded() -> T:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    allow_many_sockets()
    try:
        return uvloop.run(guarded())
    except asyncio.CancelledError:
        raise typer.Exit(130) from None


def _base_url(url: str) -> str:
    """A server's root, whether or not it was given with the `/v1` that SDKs want."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise LabError(f"'{url}' is not a URL such as http://127.0.0.1:8080")
    return url.rstrip("/").removesuffix("/v1")


def _show(console: Console, summary: str, shown: Iterable[Table], warnings: list[str]) -> None:
    console.print(f"\n{summary}\n")
    for table in shown:
        table.show(console)
    for warning in warnings:
        console.print(warning, style="yellow")


def _save(folder: Path, results: object, page: str, console: Console) -> None:
    (folder / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(results)))
    (folder / "report.html").write_text(page, encoding="utf-8")
    console.print(f"Wrote {folder / 'report.html'} and results.json", soft_wrap=True)


@app.command()
def up(
    model: Annotated[str, Option(help="tinygpt, sim, a Hugging Face id or a folder.")] = "tinygpt",
    replicas: Annotated[int | None, Option(min=1, max=64, help="Default: 3.")] = None,
    gateways: Annotated[int, Option(min=1, max=16, help="Above 1 needs redis-server.")] = 1,
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: 8080.")] = None,
    admin_port: Annotated[int | None, Option(min=1, max=65535, help="Default: 8081.")] = None,
) -> None:
    """Start replicas and Tidegate on this machine, until Ctrl-C."""
    with _explained():
        _until_stopped(demo.up(_console(), model, replicas, gateways, port, admin_port))


@app.command()
def run(
    scenario: Annotated[str, Argument(help=f"A YAML file, or: {', '.join(catalog.SHIPPED)}.")],
    arm: Annotated[list[str] | None, Option(help="Only this arm; repeatable.")] = None,
    seed: Annotated[list[int] | None, Option(help="This seed; repeatable.")] = None,
    seeds: Annotated[int, Option(min=1, help="Seeds 1 to N, unless --seed is given.")] = 1,
    out: Annotated[Path | None, Option(help="Default: results/SCENARIO.")] = None,
    gateways: Annotated[int | None, Option(min=1, max=16, help="Tidegates on one Redis.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", help="Change a value: fleet.replicas=16; repeatable.")
    ] = None,
    length: Annotated[float, Option(min=0.001, help="Make each phase so many times as long.")] = 1,
    capacity: Annotated[float | None, Option(min=0.001, help="Calls/s; not measured.")] = None,
    remeasure: Annotated[bool, Option("--remeasure", help="Forget earlier capacities.")] = False,
    target: Annotated[str | None, Option(help="A running gateway; nothing is started.")] = None,
    model: Annotated[str, Option(help="--target: the model to ask for.")] = "tinygpt",
    key: Annotated[list[str] | None, Option(help="--target: TENANT=KEY; repeatable.")] = None,
    engine: Annotated[
        list[str] | None, Option(help="--target: a replica's URL, for its metrics; repeatable.")
    ] = None,
) -> None:
    """Run an overload drill and compare its arms."""
    from lab.report.page import drill_page  # matplotlib takes a while to import

    console = _console()
    with _explained():
        path = catalog.find(scenario)
        changes = [*(settings or []), *([f"gateways={gateways}"] if gateways else [])]
        chosen = resized(with_settings(catalog.read(path), changes), length)
        arms: dict[str, Arm | Target] = {}
        if target:
            if arm or chosen.events:
                raise LabError("--target starts nothing, so it has no arms and can play no events")
            if not capacity and any(phase.load for phase in chosen.phases):
                raise LabError("--target needs --capacity here; `tidegate-lab sweep` finds it")
            engines = [_base_url(url) for url in engine or []]
            arms["target"] = Target(_base_url(target), model, _keys(chosen, key or []), engines)
        else:
            arms |= {name: chosen.arms[name] for name in _chosen("arm", arm, list(chosen.arms))}
        folder = out or Path("results") / path.stem
        folder.mkdir(parents=True, exist_ok=True)
        numbers = seed or range(1, seeds + 1)
        drill = Drill(path.stem, chosen, arms, numbers, folder, console, capacity, remeasure)
        results = _until_stopped(drill.conduct())
        if results.runs:
            _show(console, results.summary, tables(results.by_arm()), results.warnings)
            _save(folder, results, drill_page(results), console)
    raise typer.Exit(results.failed)


def _chosen(kind: str, names: list[str] | None, known: Sequence[str]) -> list[str]:
    """All that are known, unless some are named."""
    for name in set(names or []) - set(known):
        raise LabError(f"there is no {kind} '{name}'; the {kind}s are: {', '.join(known)}")
    return list(dict.fromkeys(names or known))


def _keys(scenario: Scenario, pairs: list[str]) -> dict[str, str]:
    keys = {tenant: key for tenant, _, key in (pair.partition("=") for pair in pairs)}
    if not (keys.keys() <= scenario.tenants.keys() and all(map(str.isprintable, keys.values()))):
        raise LabError(f"--key takes TENANT=KEY; the tenants are: {', '.join(scenario.tenants)}")
    return keys


@app.command()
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
    from lab.report.page import page
    from lab.sweep.plot import envelope

    console = _console()
    with _explained():
        sizes = [_size(text) for text in shape or SHAPES]
        goal = Goal(_pause("--ttft", ttft), _pause("--tpot", tpot))
        if not api_key.isprintable():
            raise LabError("--api-key has a character that cannot go in a header")
        out.mkdir(parents=True, exist_ok=True)
        probe = _until_stopped(Probe.connect(_base_url(url), model, api_key, seconds))
        found = _until_stopped(survey(probe, sizes, goal, max_concurrency, cost_per_hour, console))
        shown, policy = list(found.tables()), found.policy()
        _show(console, found.summary, reversed(shown), found.warnings)
        console.print(policy, soft_wrap=True)
        (out / "policy.yaml").write_text(policy, encoding="utf-8")
        figures = {"Envelope": envelope(found)}
        html = page("Capacity sweep", found.summary, found.warnings, shown, figures, policy)
        _save(out, found, html, console)


def _size(text: str) -> Size:
    if match := re.fullmatch(r"([1-9][0-9]{0,5})x([1-9][0-9]{0,5})", text):
        return Size(int(match[1]), int(match[2]))
    raise LabError(f"--shape {text}: expected prompt and output tokens, such as 512x128")


def _pause(option: str, text: str) -> float:
    try:
        return TypeAdapter[float](Pause).validate_python(text)
    except ValidationError:
        raise LabError(f"{option} {text}: expected a duration, such as 50ms or 1.5s") from None


def _only(known: Sequence[str]) -> Any:
    return Option(help=f"Only this one; repeatable: {', '.join(known)}.")


@app.command()
def overhead(
    case: Annotated[list[str] | None, _only(overhead_bench.CASES)] = None,
    arm: Annotated[list[str] | None, _only(cost.ARMS)] = None,
    seconds: Annotated[float, Option(min=0.01, max=5, help="Of load, for a sample.")] = 1,
    rounds: Annotated[int, Option(min=1, max=100, help="Samples of each figure.")] = 3,
    out: Annotated[Path, Option(help="Folder for the report.")] = Path("results/overhead"),
) -> None:
    """Measure what the gateway itself costs, beside other proxies."""
    console = _console()
    with _explained():
        cases, arms = _chosen("case", case, overhead_bench.CASES), _chosen("arm", arm, cost.ARMS)
        work = overhead_bench.overhead(cases, arms, cost.Effort(seconds, rounds), out, console)
        _publish("Overhead", _until_stopped(work), out, console)


@app.command()
def engine(
    arm: Annotated[list[str] | None, _only(engine_bench.ARMS)] = None,
    batch: Annotated[
        list[int] | None, Option(min=1, max=256, help="Repeatable. Default: 1, 8 and 32.")
    ] = None,
    rounds: Annotated[int, Option(min=1, max=100, help="Samples of each figure.")] = 3,
    out: Annotated[Path, Option(help="Folder for the report.")] = Path("results/engine"),
) -> None:
    """Measure the replica's speed on one core, beside transformers and llama.cpp."""
    console = _console()
    with _explained():
        arms, batches = _chosen("arm", arm, engine_bench.ARMS), batch or engine_bench.BATCHES
        work = engine_bench.engine(arms, batches, rounds, out, console)
        _publish("Engine", _until_stopped(work), out, console)


def _publish(title: str, findings: Findings, folder: Path, console: Console) -> None:
    from lab.report.page import page

    shown = [figures.table() for figures in findings.figures if figures.samples]
    _show(console, findings.summary, shown, findings.warnings)
    if shown:
        _save(
            folder, findings, page(title, findings.summary, findings.warnings, shown, {}), console
        )
    raise typer.Exit(findings.failed or not shown)
