"""Llama's forward pass in float32, over a paged KV cache.

The cache is a table with a row, or slot, for each token. A layer writes its new keys and values to
their slots, gathers each sequence's history from the table, and attends to that.

Query heads that share a KV head attend as further rows of it, so that it is read only once.
"""

import numpy as np
import torch
from torch import Tensor

from replica.blocks import BlockPool
from replica.model import batch
from replica.model.checkpoint import Checkpoint
from replica.model.graph import Graph, Program, Value
from replica.sequence import Plan


class Llama:
    def __init__(self, checkpoint: Checkpoint, pool: BlockPool, device: str, threads: int) -> None:
        self._shape = shape = checkpoint.shape
        self._block_size = pool.block_size
        slot = shape.kv_heads * shape.head_width
        self._cache = torch.empty(shape.layers, 2, pool.capacity_tokens, slot, device=device)
        self._program = Program(
            lambda graph: _Forward(graph, checkpoint, self._cache).logits(), device, threads
        )

    def logits(self, plan: Plan) -> Tensor:
        """Compute a plan into the KV cache. Returns the logits that follow each of its chunks."""
        logits = self._cache.new_empty(len(plan), self._shape.vocabulary)
        order: list[int] = []
        for places in batch.groups(plan):
            chunks = [plan[place] for place in places]
            inputs = batch.arrays(chunks, self._block_size, self._shape.sharing)
            self._program.run(inputs, out=logits[len(order) : len(order) + len(places)])
            order += places
        return logits if order == sorted(order) else logits[np.argsort(order)]


class _Forward:
    """Records the pass over one group, once. Activations are [chunk, token, width]."""

    def __init__(self, op: Graph, checkpoint: Checkpoint, cache: Tensor) -> None:
        self._op = op
        self._shape = checkpoint.shape
        self._weights = checkpoint.weights
        self._cache = cache
        self._tokens = op.input("tokens", np.int64, "chunks", "tokens")
        self._positions = op.input("positions", np.int64, "chunks", "tokens")
        self._slots = op.input("slots", np.int64, "chunks", "tokens", 1)
        self._history = op.input("history", np.int64, "chunks", "past")
        self._mask = op.input("mask", np.float32, "chunks", 1, "queries", "past")
        angles = torch.arange(self._shape.context).outer(checkpoint.frequencies)
        self._cos, self._sin = op.weight(angles.cos()), op.weight(angles.sin())

    def logits(self) -> Value:
        op, shape = self._op, self._shape
        positions, mask = self._positions, self._mask
        x = op("Gather", op.weight(self._weights["model.embed_tokens.weight"]), self._tokens)
        for index, (keys, values) in enumerate(self._cache):
            layer = f"model.layers.{index}"
            normed = self._norm(x, f"{layer}.input_layernorm")
            k, v = (self._linear(normed, f"{layer}.self_attn.{name}_proj") for name in "kv")
            k = self._remember(keys, self._rotate(k, positions, shape.kv_heads))
            v = self._remember(values, v)
            if index == shape.layers - 1:  # the other tokens were needed only for their KV
                x, normed, positions = map(self._last_token, (x, normed, positions))
                mask = op("Gather", mask, [-1] * shape.sharing, axis=2)
            x = op("Add", x, self._attention(layer, normed, positions, k, v, mask))
            x = op("Add", x, self._mlp(layer, self._norm(x, f"{layer}.post_attention_layernorm")))
        return op("Flatten", self._linear(self._norm(x, "model.norm"), "lm_head"))

    def _attention(
        self, layer: str, x: Value, positions: Value, k: Value, v: Value, mask: Value
    ) -> Value:
        op, shape = self._op, self._shape

        def dealt(rows: Tensor) -> Tensor:
            """Transformers keeps a KV head's query heads together; let the KV heads take turns."""
            heads = rows.reshape(shape.kv_heads, shape.sharing, shape.head_width, shape.width)
            return heads.transpose(0, 1).flatten(0, 2)

        q_proj, o_proj = (self._weights[f"{layer}.self_attn.{name}_proj.weight"] for name in "qo")
        q = self._rotate(op("MatMul", x, op.weight(dealt(q_proj).T)), positions, shape.heads)
        q = op("Reshape", q, [0, -1, shape.kv_heads * shape.head_width])  # 0 keeps that size
        y = op("Attention", q, k, v, mask, q_num_heads=shape.kv_heads, kv_num_heads=shape.kv_heads)
        y = op("Reshape", y, [0, -1, shape.heads * shape.head_width])
        return op("MatMul", y, op.weight(dealt(o_proj.T)))

    def _mlp(self, layer: str, x: Value) -> Value:
        op = self._op
        gate, up = (self._linear(x, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        silu = op("Mul", gate, op("Sigmoid", gate))
        return self._linear(op("Mul", silu, up), f"{layer}.mlp.down_proj")

    def _remember(self, table: Tensor, new: Value) -> Value:
        """Store new keys or values, and return each chunk's whole history of them."""
        return self._op("Gather", self._op.store(table, self._slots, new), self._history)

    def _last_token(self, x: Value) -> Value:
        return self._op("Gather", x, [-1], axis=1)

    def _rotate(self, x: Value, positions: Value, heads: int) -> Value:
        return self._op("RotaryEmbedding", x, self._cos, self._sin, positions, num_heads=heads)

    def _linear(self, x: Value, name: str) -> Value:
        return self._op("MatMul", x, self._op.weight(self._weights[f"{name}.weight"].T))

    def _norm(self, x: Value, name: str) -> Value:
        gain = self._op.weight(self._weights[f"{name}.weight"])
        return self._op("RMSNormalization", x, gain, epsilon=self._shape.norm_epsilon)
