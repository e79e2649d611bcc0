"""TinyGPT: a Llama of 5,838,080 random weights, the same in every process.

It says only printable ASCII, so its text tokenises back to the ids that produced it and a reply
that is continued from its text goes on exactly as it would have.
"""

import numpy as np
import torch

from replica.model.checkpoint import Checkpoint, Shape, rope_frequencies
from replica.text import PRINTABLE, ByteTokenizer

SHAPE = Shape(
    vocabulary=260,
    layers=6,
    width=256,
    ffn_width=1024,
    heads=8,
    kv_heads=2,
    head_width=32,
    context=2048,
    norm_epsilon=1e-5,
)
ROPE_THETA = 10_000.0
SHARPNESS = 3  # diffuse attention makes greedy output a short loop, which would hide mistakes


def checkpoint() -> Checkpoint:
    # NumPy guarantees RandomState's stream across versions and platforms; torch does not.
    random = np.random.RandomState(0)
    weights = {}
    for name, size in SHAPE.weights():
        if "norm" in name:
            values = random.uniform(0.5, 1.5, size)
        else:
            values = random.normal(0, 1 if "embed" in name else size[1] ** -0.5, size)
        if "q_proj" in name:
            values *= SHARPNESS
        weights[name] = torch.from_numpy(values).float()
    frequencies = rope_frequencies(SHAPE.head_width, ROPE_THETA)
    return Checkpoint(SHAPE, weights, frequencies, ByteTokenizer(), PRINTABLE)
