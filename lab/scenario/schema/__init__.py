"""The scenario file. Every value is checked here, so that a drill never fails halfway on a typo."""

from lab.scenario.schema.fleet import Engine, Fleet
from lab.scenario.schema.scenario import SMG_PLACES, Arm, Event, Scenario, Tunable
from lab.scenario.schema.values import Mix, Pause, Priority
from lab.scenario.schema.workload import (
    SYNTHETIC,
    Api,
    Objective,
    Phase,
    RetryBudget,
    Sampling,
    Sessions,
    Shape,
    Tenant,
)

__all__ = [
    "SMG_PLACES",
    "SYNTHETIC",
    "Api",
    "Arm",
    "Engine",
    "Event",
    "Fleet",
    "Mix",
    "Objective",
    "Pause",
    "Phase",
    "Priority",
    "RetryBudget",
    "Sampling",
    "Scenario",
    "Sessions",
    "Shape",
    "Tenant",
    "Tunable",
]
