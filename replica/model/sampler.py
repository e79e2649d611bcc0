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
    settings = [[s.sampling.temperature, s.sampling.top_p, _uniform(s)] for s in sequences]
    temperature, top_p, uniform = logits.new_tensor(settings).chunk(3, dim=1)
    probabilities = (logits / temperature).softmax(dim=1)
    # Sorting a large vocabulary can take longer than the model does, so only top-p pays for it.
    if rows := [row for row, each in enumerate(sequences) if each.sampling.top_p < 1]:
        probabilities[rows] = _nucleus(probabilities[rows], top_p[rows])
    return _quantile(probabilities, uniform).squeeze(1)


def _nucleus(probabilities: Tensor, top_p: Tensor) -> Tensor:
    """Keep only the likeliest tokens that reach top-p, and any that tie with the last of them."""
    ranked = probabilities.sort(dim=1, descending=True).values
    least = ranked.gather(1, _quantile(ranked, top_p))
    return probabilities.where(probabilities >= least, 0)


def _quantile(weights: Tensor, share: Tensor) -> Tensor:
    """The first place in each row at which the running sum reaches a share of the total."""
    cumulative = weights.cumsum(dim=1)
    return torch.searchsorted(cumulative, share * cumulative[:, -1:])


def _uniform(sequence: Sequence) -> float:
    return xxh3_64_intdigest(f"{sequence.sampling.seed} {len(sequence.tokens)}".encode()) / 2**64
