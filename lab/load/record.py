"""What became of a call."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lab.load.apis import Usage
from lab.load.replies import Outcome
from lab.scenario.call import Call


class Failure(NamedTuple):
    """An attempt that did not deliver."""

    outcome: Outcome
    reason: str
    took: float


@dataclass(slots=True)
class Record:
    """Times count from when the call was due, so lag hides nothing."""

    call: Call
    lag: float  # how late the generator sent it
    outcome: Outcome = "error"
    first_token: float | None = None  # streams only
    latency: float = 0
    attempts: int = 0
    usage: Usage | None = None
    failures: list[Failure] = field(default_factory=list)
    streamed_by_end: int = 0  # output tokens that had come when the last phase ended under it

    @property
    def delivered(self) -> bool:
        return self.outcome == "delivered"

    @property
    def ended(self) -> float:
        return self.call.at + self.latency

    @property
    def prompt_tokens(self) -> int:
        return self.usage.prompt_tokens if self.usage else self.call.context + self.call.prompt

    @property
    def output_tokens(self) -> int:
        return self.usage.completion_tokens if self.usage else self.call.output * self.call.n

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def later_tokens(self) -> float:
        """After the first, in each choice: they are decoded side by side."""
        return self.output_tokens / self.call.n - 1

    @property
    def per_token(self) -> float | None:
        if self.first_token is None or self.later_tokens < 1:
            return None
        return (self.latency - self.first_token) / self.later_tokens
