"""One choice of a request as the scheduler and the runners see it: token ids, never text."""

from array import array
from collections import abc
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

type Finish = Literal["stop", "length", "abort", "error"]
type Tokens = abc.Sequence[int]

FAILED = -1
"""What a runner returns in place of a token when one sequence's numbers went bad."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """How the next token is chosen."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    stop_tokens: frozenset[int] = frozenset()
    script: Tokens = b""  # the timing model says these instead of sampling


class Sequence:
    """A prompt and its output so far. `blocks` hold the KV of `tokens[:computed]`."""

    def __init__(
        self, prompt: abc.Iterable[int], max_tokens: int, sampling: Sampling | None = None
    ) -> None:
        self.tokens = array("I", prompt)
        self.prompt_tokens = len(self.tokens)
        self.output_tokens = 0
        self.max_tokens = max_tokens
        self.sampling = sampling or Sampling()
        self.finish_at_limit: Finish = "length"  # "stop" for a script that ends by itself
        self.arrived = 0.0  # on the timing model's clock

        self.rank = (0, 0)  # priority and order of arrival: the lowest is served first
        self.computed = 0
        self.blocks: list[int] = []
        self.hashes: list[int] = []  # of its full blocks, filled in as they are needed
        self.published = 0  # how many of its blocks have been offered to the prefix cache
        self.cached_tokens: int | None = None  # prefix-cache hits when it was first admitted
        self.finish: Finish | None = None


class Chunk(Struct, gc=False):
    """One sequence's share of a step: compute the positions from `start` up to `end`.

    With speculative decoding, `end` lies beyond the sequence's tokens by the number of drafts.
    """

    sequence: Sequence
    start: int
    end: int
    blocks: list[int]  # stays valid for the whole step, even if the sequence is aborted meanwhile
    decodes: bool  # starts at the newest output token, as opposed to prefill or recomputation
    yields: int  # new tokens: none until the prefill is complete


type Plan = list[Chunk]
