"""Distributions of token counts: `2000`, `[100, 400]`, or `{median: 200, p99: 4000, max: 8000}`."""

import math
from random import Random
from statistics import NormalDist
from typing import Annotated, Self

from pydantic import Field, model_validator

from gateway.config.document import Section

MAX_TOKENS = 2_000_000  # beyond any engine's context, and still a prompt that fits in memory
Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
_Z99 = NormalDist().inv_cdf(0.99)


class Length(Section):
    """Uniform from `min` to `max`; with `median` and `p99`, log-normal and clipped to them."""

    min: Tokens = 1
    max: Tokens
    median: Tokens | None = None
    p99: Tokens | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: object) -> object:
        match value:
            case int() | str():
                return {"min": value, "max": value}
            case [low, high]:
                return {"min": low, "max": high}
            case dict() | Length():
                return value
        raise ValueError("expected a number, [least, most] or {median: N, p99: N, max: N}")

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"the least length, {self.min}, is above the most, {self.max}")
        if (self.median is None) != (self.p99 is None) or (self.median or 0) > (self.p99 or 0):
            raise ValueError("a heavy tail needs a 'median' and a 'p99' that is no smaller")
        return self

    def draw(self, rng: Random) -> int:
        if self.median is None or self.p99 is None:
            return rng.randint(self.min, self.max)
        sigma = math.log(self.p99 / self.median) / _Z99
        return min(max(round(rng.lognormvariate(math.log(self.median), sigma)), self.min), self.max)
