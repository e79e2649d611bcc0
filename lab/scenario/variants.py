"""Scenarios made from scenarios: for one arm, for a shorter run, with some values changed."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import yaml
from pydantic import BaseModel, ValidationError

from gateway.config.document import MisplacedError
from lab.errors import LabError
from lab.scenario.schema import Arm, Engine, Fleet, Phase, Scenario, Sessions

# The power of the time scale that each field is multiplied by.
_DIMENSION = dict.fromkeys(("rate", "speed", "divide_pause"), -1) | dict.fromkeys(
    (
        *("duration", "at", "lasts", "every", "settle", "ttft", "tpot", "queue_timeout"),
        *("timeout", "backoff", "window", "disconnect_within", "warm_up", "drain"),
    ),
    1,
)


def changed[M: BaseModel](base: M, *changes: M) -> M:
    """`base` with the fields that each of `changes` spells out."""
    return base.model_copy(
        update={key: getattr(change, key) for change in changes for key in change.model_fields_set}
    )


def engines(fleet: Fleet) -> list[Engine]:
    """The options of each replica."""
    unequal = [changed(fleet.engine, change) for change in fleet.unequal]
    return unequal + [fleet.engine] * (fleet.replicas - len(unequal))


def for_arm(scenario: Scenario, arm: Arm) -> tuple[Scenario, Arm]:
    """What an arm really runs: each tenant's client and each engine in full, at its time scale."""
    tenants = {
        name: tenant.model_copy(
            update={
                "client": changed(scenario.client, tenant.client, arm.client),
                "users": arm.users.get(name, tenant.users),
            }
        )
        for name, tenant in scenario.tenants.items()
    }
    unequal = [changed(engine, arm.engine) for engine in engines(scenario.fleet)]
    fleet = scenario.fleet.model_copy(update={"unequal": unequal})
    whole = scenario.model_copy(update={"tenants": tenants, "fleet": fleet})
    return _slowed(whole, scenario.time_scale), _slowed(arm, scenario.time_scale)


def _slowed[T](value: T, scale: float, power: int = 0) -> T:
    result: object = value
    if isinstance(value, BaseModel):
        fields = {key: _slowed(item, scale, _DIMENSION.get(key, 0)) for key, item in value}
        result = value.model_copy(update=fields)
    elif isinstance(value, list):
        result = [_slowed(item, scale, power) for item in value]
    elif isinstance(value, dict):
        result = {key: _slowed(item, scale) for key, item in value.items()}
    elif power and isinstance(value, int | float):
        result = value * scale**power
    return cast(T, result)


def resized(scenario: Scenario, factor: float) -> Scenario:
    """The same rates for `factor` times as long. Events keep their times."""
    for phase in scenario.phases:
        if factor != 1 and phase.trace and not phase.duration:
            raise LabError(f"--length needs a 'duration' in phase '{phase.name}', to cut its trace")
    phases = [
        phase.model_copy(
            update={"duration": phase.duration * factor}
            | ({"calls": max(1, round(phase.calls * factor))} if phase.calls else {})
        )
        for phase in scenario.phases
    ]
    return scenario.model_copy(update={"phases": phases, "warm_up": scenario.warm_up * factor})


def with_traces(scenario: Scenario, change: Callable[[str], str]) -> Scenario:
    """Each trace, whether of a phase or of sessions, replaced by what `change` makes of it."""

    def traced[M: (Phase, Sessions)](part: M) -> M:
        return part.model_copy(update={"trace": change(part.trace)}) if part.trace else part

    tenants = {
        name: t.model_copy(update={"sessions": traced(t.sessions)}) if t.sessions else t
        for name, t in scenario.tenants.items()
    }
    return scenario.model_copy(
        update={"phases": list(map(traced, scenario.phases)), "tenants": tenants}
    )


class _TextLoader(yaml.SafeLoader):
    """As in a file, a scalar stays text: `40` is no duration, and `off` is not `false`."""


for _kind in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def with_settings(scenario: Scenario, settings: Iterable[str]) -> Scenario:
    """Apply settings such as `fleet.replicas=16` or `phases.0.load=2`, and check the result."""
    document = scenario.model_dump(exclude_unset=True)
    for setting in settings:
        path, equals, text = setting.partition("=")
        if not equals:
            raise LabError(f"--set {setting}: expected PATH=VALUE, such as fleet.replicas=4")
        try:
            *parents, last = path.split(".")
            node: Any = document
            for key in parents:
                node = node[int(key)] if isinstance(node, list) else node.setdefault(key, {})
            node[int(last) if isinstance(node, list) else last] = yaml.load(text, _TextLoader)
        except yaml.YAMLError:
            raise LabError(f"--set {setting}: the value is not YAML") from None
        except LookupError, ValueError, TypeError, AttributeError:
            raise LabError(f"--set {setting}: the scenario has no such place") from None
    try:
        return Scenario.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error")
        place = first["loc"] + (cause.place if isinstance(cause, MisplacedError) else ())
        problem = "unknown key" if first["type"] == "extra_forbidden" else cause or first["msg"]
        raise LabError(f"--set {'.'.join(map(str, place))}".strip() + f": {problem}") from None
