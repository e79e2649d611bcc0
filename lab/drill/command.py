"""`tidegate-lab run`: from options to a drill, and from its results to a report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from lab.drill.session import Drill, Results
from lab.drill.stage import Target
from lab.drill.tables import tables
from lab.errors import LabError
from lab.options import base_url, chosen
from lab.scenario import catalog
from lab.scenario.schema import Arm, Scenario
from lab.scenario.variants import resized, with_settings
from lab.terminal import plain_console, publish, until_stopped
lazy from lab.drill.plots import figures  # matplotlib takes a while to import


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
    length: Annotated[
        float, Option(min=0.001, max=1000, help="Make each phase so many times as long.")
    ] = 1,
    capacity: Annotated[
        float | None, Option(min=0.001, max=1e6, help="Calls/s, in place of a measurement.")
    ] = None,
    remeasure: Annotated[bool, Option("--remeasure", help="Forget earlier capacities.")] = False,
    target: Annotated[str | None, Option(help="A running gateway; nothing is started.")] = None,
    model: Annotated[str, Option(help="--target: the model to ask for.")] = "tinygpt",
    key: Annotated[list[str] | None, Option(help="--target: TENANT=KEY; repeatable.")] = None,
    engine: Annotated[
        list[str] | None, Option(help="--target: a replica's URL, for its metrics; repeatable.")
    ] = None,
) -> None:
    """Run an overload drill and compare its arms."""
    path = catalog.find(scenario)
    changes = [*(settings or []), *([f"gateways={gateways}"] if gateways else [])]
    wanted = resized(with_settings(catalog.read(path), changes), length)
    arms: dict[str, Arm | Target]
    if target:
        if arm or gateways or wanted.events:
            raise LabError("--target starts nothing, so it takes no --arm, --gateways or events")
        if not capacity and any(phase.load for phase in wanted.phases):
            raise LabError("--target needs --capacity here; `tidegate-lab sweep` finds it")
        clients = [wanted.client, *(tenant.client for tenant in wanted.tenants.values())]
        if not engine and any(client.bypass for client in clients):
            raise LabError("calls that bypass --target need a replica to go to: give --engine")
        engines = [base_url(url) for url in engine or []]
        arms = {"target": Target(base_url(target), model, _keys(wanted, key or []), engines)}
    elif key or engine:
        raise LabError("--key and --engine belong to a --target")
    else:
        arms = {name: wanted.arms[name] for name in chosen("arm", arm, list(wanted.arms))}
    folder = out or Path("results") / path.stem
    folder.mkdir(parents=True, exist_ok=True)
    console, numbers = plain_console(), seed or range(1, seeds + 1)
    results = Results(path.stem, wanted.about)
    drill = Drill(results, wanted, arms, numbers, folder, console, capacity, remeasure)
    try:
        until_stopped(drill.conduct())
    finally:
        if results.runs:
            shown = list(tables(results.by_arm()))
            publish(console, folder, results.name, results, shown, figures(results))
    raise Exit(results.failed)


def _keys(scenario: Scenario, pairs: list[str]) -> dict[str, str]:
    keys = {tenant: key for tenant, _, key in (pair.partition("=") for pair in pairs)}
    usable = all(key and key.isprintable() for key in keys.values())
    if not (usable and keys.keys() <= scenario.tenants.keys()):
        raise LabError(f"--key takes TENANT=KEY; the tenants are: {', '.join(scenario.tenants)}")
    return keys
