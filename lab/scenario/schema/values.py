"""The kinds of value that several sections of a scenario take."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, StringConstraints

from gateway.config.units import Duration

# Names end up in API keys, file names and peers' configuration files.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
Pause = Annotated[Duration, Field(gt=0)]
Mix = Annotated[dict[Name, PositiveFloat], Field(min_length=1)]
Priority = Literal["high", "normal", "low"]


def _all_or_none(value: object) -> object:
    return {"true": 1, "false": 0}.get(str(value).lower(), value)


Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_all_or_none)]
