"""How many tokens a request will take, learned from the replies to earlier ones."""

from dataclasses import dataclass

from gateway.policy.averages import Average

MEDIA_TOKENS = 1000  # an image or a clip is of this order, however long its encoding
FIRST_GUESS_CHARS_PER_TOKEN = 4.0  # English under the usual tokenizers
FIRST_GUESS_OUTPUT = 256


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


class Lengths:
    """One tenant's prompts and outputs on one pool."""

    def __init__(self) -> None:
        self._chars = Average(32)
        self._tokens = Average(32)
        self._output = Average(64)

    @property
    def calibrated(self) -> bool:
        return self._tokens.count > 0

    def prompt(self, demand: Demand) -> int:
        ratio = FIRST_GUESS_CHARS_PER_TOKEN
        if self.calibrated:
            ratio = self._chars.mean / self._tokens.mean
        return round(demand.chars / ratio) + demand.media * MEDIA_TOKENS + demand.token_ids

    def output(self, demand: Demand) -> int:
        """On the long side of typical: running out of KV costs more than leaving some free."""
        typical: float = FIRST_GUESS_OUTPUT
        if self._output.count:
            typical = self._output.mean + self._output.deviation
        if demand.ceiling is not None:
            typical = min(typical, demand.ceiling)
        return round(typical) * demand.choices

    def learn(self, demand: Demand, prompt: int | None, output: int | None) -> None:
        if prompt and demand.chars and not (demand.media or demand.token_ids):
            self._chars.add(demand.chars)
            self._tokens.add(prompt)
        if output:
            self._output.add(output / demand.choices)
