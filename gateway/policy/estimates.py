"""How many tokens a request will take, learned from the replies to earlier ones."""

from bisect import bisect_right, insort
from collections import deque
from dataclasses import dataclass

from gateway.policy.averages import Average

MEDIA_TOKENS = 1000  # an image or a clip is of this order, however long its encoding
FIRST_GUESS_CHARS_PER_TOKEN = 4.0  # English under the usual tokenizers
MAX_CHARS_PER_TOKEN = 8.0  # beyond this a prompt is padding, and teaches nothing of the tokenizer
FIRST_GUESS_OUTPUT = 256
OUTPUTS_KEPT = 128


@dataclass(slots=True)
class Demand:
    """What a request says about its size."""

    chars: int = 0
    media: int = 0
    token_ids: int = 0
    ceiling: int | None = None
    """Its `max_tokens`. An endpoint that generates nothing has 0."""
    choices: int = 1
    streamed: bool = False
    prefix: tuple[int, ...] = ()
    """Hashes of ever longer beginnings of the prompt."""
    session: int | None = None
    tools: bool = False
    escapes: int = 0
    """Characters that are written as `\\uXXXX`."""

    @property
    def text(self) -> int:
        """Roughly the prompt's bytes in UTF-8, however its JSON was written."""
        return max(self.chars - 4 * self.escapes, 0)


class Lengths:
    """One tenant's prompts and outputs on one pool."""

    def __init__(self) -> None:
        self._chars = Average(32)
        self._tokens = Average(32)
        self._output = Average(OUTPUTS_KEPT // 2)
        self._recent: deque[float] = deque()
        self._sorted: list[float] = []

    @property
    def calibrated(self) -> bool:
        return self._tokens.count > 0

    def prompt(self, demand: Demand) -> int:
        text = demand.text / FIRST_GUESS_CHARS_PER_TOKEN
        if self.calibrated:
            # Tiny prompts are mostly chat template. More text adds at most a token a character.
            usual = self._tokens.mean
            text = min(demand.text * usual / self._chars.mean, usual + demand.text)
        return round(text) + demand.media * MEDIA_TOKENS + demand.token_ids

    def output(self, demand: Demand) -> int:
        typical = self._output.mean if self._recent else FIRST_GUESS_OUTPUT
        return round(_capped(typical, demand))

    def remaining(self, demand: Demand, generated: float, quantile: float) -> float:
        """Tokens to come: a `quantile` of the recent outputs that were longer than this one is."""
        each, outputs = generated / demand.choices, self._sorted
        shorter = bisect_right(outputs, each)
        if shorter < len(outputs):
            total = outputs[shorter + int(quantile * (len(outputs) - shorter))]
        else:  # lengths have a long tail
            total = max(each * (1 + quantile), 0 if outputs else FIRST_GUESS_OUTPUT)
        return max(_capped(total, demand) - generated, 0.0)

    def learn(self, demand: Demand, prompt: int | None, output: int | None) -> None:
        plausible = prompt and 0 < demand.text <= MAX_CHARS_PER_TOKEN * prompt
        if prompt and plausible and not (demand.media or demand.token_ids):
            self._chars.add(demand.text)
            self._tokens.add(prompt)
        if output:
            self._output.add(each := output / demand.choices)
            self._recent.append(each)
            insort(self._sorted, each)
            if len(self._recent) > OUTPUTS_KEPT:
                del self._sorted[bisect_right(self._sorted, self._recent.popleft()) - 1]


def _capped(output: float, demand: Demand) -> float:
    return (output if demand.ceiling is None else min(output, demand.ceiling)) * demand.choices
