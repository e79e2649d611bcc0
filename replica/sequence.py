"""One request as the scheduler and the runners see it: token ids and counts, never text."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

type Finish = Literal["stop", "length", "abort", "error"]

FAILED = -1
"""What a runner returns in place of a token when one sequence's numbers went bad."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """How the next token is chosen."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    stop_tokens: frozenset[int] = frozenset()
    script: tuple[int, ...] | bytes = b""  # the timing model says these instead of sampling


class Sequence:
    """A prompt and its output so far. `blocks` hold the KV of `tokens[:computed]`."""

    def __init__(
        self, prompt: Iterable[int], max_tokens: int, sampling: Sampling | None = None
    ) -> None:
        self.tokens = array("I", prompt)
        self.prompt_tokens = len(self.tokens)
        self.max_tokens = max_tokens
        self.sampling = sampling or Sampling()
        self.finish_at_limit: Finish = "length"  # "stop" for a script that ends by itself
        self.arrived = 0.0  # on the timing model's clock

        self.computed = 0
        self.blocks: list[int] = []
        self.hashes: list[int] = []  # of its full blocks, filled in as they are needed
        self.cached_tokens: int | None = None  # prefix-cache hits when it was first admitted
        self.finish: Finish | None = None

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens


class Chunk(NamedTuple):
    """One sequence's share of a step: compute `tokens[start:end]`."""

    sequence: Sequence
    start: int
    end: int
    blocks: list[int]  # stays valid for the whole step, even if the sequence is aborted meanwhile
    decodes: bool  # just the newest output token, as opposed to prefill or recomputation
    samples: bool  # reaches the end of the sequence, so the step yields its next token


type Plan = list[Chunk]
