"""From a plan to the arrays that the model reads: where each token is, and what it may attend to.

The model takes a rectangle: chunks with the same number of tokens, their histories padded to the
longest. Usually all the decoding chunks are one group, and each prefill is a group of its own.

A mask does not stop a NaN (0 x NaN is NaN), so padding must never show a sequence anyone else's
data, nor a slot that has not been written: a short history repeats its own last slot.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replica.sequence import Chunk, Plan

# Another group is another pass over the weights. On a CPU, that takes about as long as attending to
# so many positions, for TinyGPT and for SmolLM2-135M alike.
MAX_PADDING = 2048


def groups(plan: Plan) -> list[list[int]]:
    """The places of a plan's chunks, in groups that are each computed in one pass."""
    sizes = [(chunk.end - chunk.start, chunk.end, place) for place, chunk in enumerate(plan)]
    found: list[list[int]] = []
    group_tokens = longest = padding = 0
    for tokens, end, place in sorted(sizes, reverse=True):
        padding += tokens * (longest - end)
        if tokens != group_tokens or padding > MAX_PADDING:
            group_tokens, longest, padding = tokens, end, 0
            found.append([])
        found[-1].append(place)
    return [sorted(places) for places in found]


def arrays(chunks: list[Chunk], block_size: int, sharing: int) -> dict[str, NDArray[Any]]:
    """A group as the model's inputs. `sharing` query heads each need their row of the mask."""
    tokens = [chunk.sequence.tokens[chunk.start : chunk.end] for chunk in chunks]
    positions = np.array([range(chunk.start, chunk.end) for chunk in chunks])
    widest = max(len(chunk.blocks) for chunk in chunks)
    tables = np.array([chunk.blocks + [0] * (widest - len(chunk.blocks)) for chunk in chunks])
    slots = (tables[:, :, None] * block_size + np.arange(block_size)).reshape(len(chunks), -1)

    each = np.arange(len(chunks))[:, None]
    past = np.arange(max(chunk.end for chunk in chunks))
    unseen = past > positions.repeat(sharing, axis=1)[:, None, :, None]
    return {
        "tokens": np.array(tokens, np.int64),
        "positions": positions,
        "slots": slots[each, positions, None],
        "history": slots[each, np.minimum(past, positions[:, -1:])],
        "mask": np.where(unseen, np.float32("-inf"), np.float32(0)),
    }
