"""`tidegate-lab run`: from options to a drill, and from its results to a report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from lab.drill.results import Results, setting
from lab.drill.session import Drill
from lab.drill.stage import Target
from lab.drill.tables import tables
from lab.errors import LabError
from lab.fleet.peers import KEY_VARIABLE
from lab.fleet.supply import OwnFleet
from lab.options import base_url, chosen
from lab.scenario import catalog
from lab.scenario.schema import Arm, Scenario
from lab.scenario.variants import resized, with_settings, with_traces
from lab.terminal import plain_console, publish, until_stopped
lazy from lab.drill.plots import figures  # matplotlib takes a while to import


def run(
    scenario: Annotated[str, Argument(help=f"A YAML file, or: {', '.join(catalog.SHIPPED)}.")],
    arm: Annotated[list[str] | None, Option(help="Only this arm; repeatable.")] = None,
    seed: Annotated[list[int] | None, Option(help="This seed; repeatable.")] = None,
    seeds: Annotated[int, Option(min=1, help="Seeds 1 to N, unless --seed is given.")] = 1,
    out: Annotated[Path | None, Option(help="Default: results/SCENARIO.")] = None,
    trace: Annotated[
        Path | None, Option(help="Replay this file in place of the scenario's.")
    ] = None,
    gateways: Annotated[int | None, Option(min=1, max=16, help="Tidegates on one Redis.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", help="Change a value: fleet.replicas=16; repeatable.")
    ] = None,
    length: Annotated[
        float, Option(min=0.001, max=1000, help="Make each phase so many times as long.")
    ] = 1,
    capacity: Annotated[
        float | None, Option(min=0.001, max=1e6, help="Calls/s, in place of a measurement.")
    ] = None,
    remeasure: Annotated[bool, Option("--remeasure", help="Forget earlier capacities.")] = False,
    target: Annotated[str | None, Option(help="A running gateway; nothing is started.")] = None,
    model: Annotated[
        str | None,
        Option(help="The model to ask for. Default: --engine's; with --target, tinygpt."),
    ] = None,
    key: Annotated[list[str] | None, Option(help="--target: TENANT=KEY; repeatable.")] = None,
    engine: Annotated[
        list[str] | None, Option(help="A running replica, in place of the scenario's; repeatable.")
    ] = None,
    engine_key: Annotated[
        str | None, Option(envvar=KEY_VARIABLE, help="--engine's API key.")
    ] = None,
) -> None:
    """Run an overload drill and compare its arms."""
    path = catalog.find(scenario)
    changes = [*(settings or []), *([f"gateways={gateways}"] if gateways else [])]
    wanted = resized(with_settings(catalog.read(path), changes), length)
    if trace:
        if not wanted.traces:
            raise LabError(f"--trace: the scenario '{path.stem}' replays none")
        wanted = with_traces(wanted, lambda _: str(trace.absolute()))
    engines, own = [base_url(url) for url in engine or []], None
    arms: dict[str, Arm | Target]
    if target:
        if arm or gateways or wanted.events:
            raise LabError("--target starts nothing, so it takes no --arm, --gateways or events")
        if not capacity and any(phase.load for phase in wanted.phases):
            raise LabError("--target needs --capacity here; `tidegate-lab sweep` finds it")
        clients = [wanted.client, *(tenant.client for tenant in wanted.tenants.values())]
        if not engine and any(client.bypass for client in clients):
            raise LabError("calls that bypass --target need a replica to go to: give --engine")
        arms = {
            "target": Target(
                base_url(target), model or "tinygpt", _keys(wanted, key or []), engines
            )
        }
    elif key:
        raise LabError("--key belongs to a --target; the engines' own is --engine-key")
    elif model and not engines:
        raise LabError("--model is for --engine or --target; else --set fleet.engine.model=NAME")
    else:
        own = OwnFleet(engines, model, engine_key) if engines else None
        arms = {name: wanted.arms[name] for name in chosen("arm", arm, list(wanted.arms))}
    if target or own:
        wanted = _on_running_engines(wanted)
    folder = out or Path("results") / path.stem
    folder.mkdir(parents=True, exist_ok=True)
    console, numbers = plain_console(), seed or range(1, seeds + 1)
    results = Results(path.stem, wanted.about, setting(wanted, running=bool(target or own)))
    drill = Drill(results, wanted, arms, numbers, folder, console, own, capacity, remeasure)
    try:
        until_stopped(drill.conduct())
    finally:
        if results.runs:
            shown = [*tables(results.by_arm()), *results.tuning_tables()]
            publish(console, folder, results.name, results, shown, figures(results))
    raise Exit(results.failed)


def _on_running_engines(scenario: Scenario) -> Scenario:
    """They keep their own time, and the lab cannot stop them."""
    for event in scenario.events:
        if event.do not in ("reload", "restart_gateways"):
            raise LabError(f"'{event.do}' needs replicas that the lab has started, not --engine")
    fleet = scenario.fleet.model_copy(update={"standby": 0})
    return scenario.model_copy(update={"speedup": 1, "fleet": fleet})


def _keys(scenario: Scenario, pairs: list[str]) -> dict[str, str]:
    keys = {tenant: key for tenant, _, key in (pair.partition("=") for pair in pairs)}
    usable = all(key and key.isprintable() for key in keys.values())
    if not (usable and keys.keys() <= scenario.tenants.keys()):
        raise LabError(f"--key takes TENANT=KEY; the tenants are: {', '.join(scenario.tenants)}")
    return keys
