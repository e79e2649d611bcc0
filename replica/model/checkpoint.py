"""What a model is before it runs: its shape, its weights and its tokenizer."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from replica.text import Tokenizer


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    norm_epsilon: float

    @property
    def sharing(self) -> int:
        """How many query heads share a KV head."""
        return self.heads // self.kv_heads

    @property
    def bytes(self) -> int:
        """Of all weights, in float32."""
        return 4 * sum(math.prod(size) for _, size in self.weights())

    def weights(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Every weight's name, as in transformers' `LlamaForCausalLM`, and its size."""
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        yield "model.embed_tokens.weight", (self.vocabulary, self.width)
        for layer in range(self.layers):
            for name, size in {
                "input_layernorm": (self.width,),
                "self_attn.q_proj": (queries, self.width),
                "self_attn.k_proj": (keys, self.width),
                "self_attn.v_proj": (keys, self.width),
                "self_attn.o_proj": (self.width, queries),
                "post_attention_layernorm": (self.width,),
                "mlp.gate_proj": (self.ffn_width, self.width),
                "mlp.up_proj": (self.ffn_width, self.width),
                "mlp.down_proj": (self.width, self.ffn_width),
            }.items():
                yield f"model.layers.{layer}.{name}.weight", size
        yield "model.norm.weight", (self.width,)
        yield "lm_head.weight", (self.vocabulary, self.width)


@dataclass(frozen=True)
class Checkpoint:
    shape: Shape
    weights: Mapping[str, Tensor]
    frequencies: Tensor  # RoPE: radians per position, for each pair of a head's dimensions
    tokenizer: Tokenizer
    sayable: range | None = None  # the only tokens that may be sampled


def rope_frequencies(head_width: int, theta: float) -> Tensor:
    return torch.pow(theta, torch.arange(0, head_width, 2) / head_width).reciprocal()
