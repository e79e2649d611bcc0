"""From logits to tokens: greedy, or by temperature and top-p.

A draw is a hash of the sequence's seed and position, so it has no state: batching, preemption and
continuation do not change what a seeded request says.
"""

from math import isfinite

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from replica.sequence import FAILED, Sequence

GREEDY_BELOW = 1e-5  # a temperature, as in vLLM; dividing by much less would overflow


def sample(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    """A token for each row, or `FAILED` for a row that is not finite."""
    tokens = logits.argmax(dim=1)
    rows = [row for row, each in enumerate(sequences) if each.sampling.temperature >= GREEDY_BELOW]
    if rows:
        tokens[rows] = _draw(logits[rows].nan_to_num(0, 0, 0), [sequences[row] for row in rows])
    checked = zip(tokens.tolist(), logits.sum(dim=1).tolist(), strict=True)
    return [token if isfinite(total) else FAILED for token, total in checked]


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """Invert the cumulative distribution, cut after the likeliest tokens that reach top-p."""
    settings = [[s.sampling.temperature, s.sampling.top_p, _uniform(s)] for s in sequences]
    temperature, top_p, uniform = logits.new_tensor(settings).chunk(3, dim=1)
    probabilities, tokens = (logits / temperature).softmax(dim=1).sort(dim=1, descending=True)
    cumulative = probabilities.cumsum(dim=1)
    nucleus = cumulative.gather(1, torch.searchsorted(cumulative, top_p * cumulative[:, -1:]))
    return tokens.gather(1, torch.searchsorted(cumulative, uniform * nucleus)).squeeze(1)


def _uniform(sequence: Sequence) -> float:
    return xxh3_64_intdigest(f"{sequence.sampling.seed} {len(sequence.tokens)}".encode()) / 2**64
