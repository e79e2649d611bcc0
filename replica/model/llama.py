"""Llama's forward pass in float32, arranged for few operations a step.

At these sizes an operation's overhead rivals its arithmetic, so the weights are rewritten once:
Q, K and V are one projection, as are gate and up; a norm's gain is part of the projection after it;
each head's dimensions are paired, which makes RoPE one complex multiplication; and the query heads
are in the order that attention reads and writes them.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import silu

from replica.model.attention import PagedAttention
from replica.model.checkpoint import Checkpoint
from replica.model.linear import Linear
from replica.sequence import Plan


class Layer:
    def __init__(self, checkpoint: Checkpoint, index: int, device: torch.device) -> None:
        shape = checkpoint.shape

        def weight(name: str) -> Tensor:
            stored = checkpoint.weights[f"model.layers.{index}.{name}.weight"]
            return stored.to(device, torch.float32)

        def paired(rows: Tensor) -> Tensor:
            """Transformers rotates dimension i with i + half; put those two side by side."""
            halves = rows.view(-1, 2, shape.head_width // 2, shape.width)
            return halves.transpose(1, 2).flatten(0, 2)

        def dealt(rows: Tensor) -> Tensor:
            """Transformers keeps a KV head's query heads together; let the KV heads take turns."""
            heads = rows.reshape(shape.kv_heads, -1, shape.head_width, shape.width)
            return heads.transpose(0, 1).flatten(0, 2)

        def gain(name: str) -> Tensor:
            return weight(name) * math.sqrt(shape.width)

        linear = partial(Linear, model_bytes=shape.bytes)
        q, k, v, o = (weight(f"self_attn.{name}_proj") for name in "qkvo")
        gate, up, down = (weight(f"mlp.{name}_proj") for name in ("gate", "up", "down"))
        self.qkv = linear(torch.cat([paired(dealt(q)), paired(k), v]) * gain("input_layernorm"))
        self.out = linear(dealt(o.T).T.contiguous())
        self.gate_up = linear(torch.cat([gate, up]) * gain("post_attention_layernorm"))
        self.down = linear(down)


class Llama:
    def __init__(
        self, checkpoint: Checkpoint, blocks: int, block_size: int, device: torch.device
    ) -> None:
        def weight(name: str) -> Tensor:
            return checkpoint.weights[f"{name}.weight"].to(device, torch.float32)

        self._shape = shape = checkpoint.shape
        self._attention = PagedAttention(shape, blocks, block_size, device)
        self._embedding = weight("model.embed_tokens")
        self._layers = [Layer(checkpoint, index, device) for index in range(shape.layers)]
        head = weight("lm_head") * weight("model.norm") * math.sqrt(shape.width)
        self._head = Linear(head, shape.bytes)
        self._least_norm = torch.tensor(math.sqrt(shape.norm_epsilon * shape.width), device=device)
        angles = torch.arange(shape.context).view(-1, 1, 1) * checkpoint.frequencies
        self._rotations = torch.polar(torch.ones_like(angles), angles).to(device)

    def logits(self, plan: Plan) -> Tensor:
        """Compute a plan into the KV cache. Returns the logits that follow each of its chunks."""
        shape = self._shape
        batch = self._attention.prepare(plan)
        rotations = self._rotations.index_select(0, batch.positions)
        x = self._embedding.index_select(0, batch.tokens)
        groups = batch.groups
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(self._norm(x)).view(x.shape[0], -1, shape.head_width)
            qkv.view(torch.complex64).narrow(1, 0, shape.heads + shape.kv_heads).mul_(rotations)
            if layer is self._layers[-1]:  # the other rows were needed only for their KV
                x, groups = x.index_select(0, batch.last_rows), [group.ends() for group in groups]
            x += layer.out(self._attention.attend(index, batch.slots, groups, qkv))
            gate, up = layer.gate_up(self._norm(x)).chunk(2, dim=1)
            x += layer.down(silu(gate, inplace=True).mul_(up))
        return self._head(self._norm(x.index_select(0, batch.order)))

    def _norm(self, x: Tensor) -> Tensor:
        """RMSNorm, less its gain and a factor of sqrt(width), in half of `rms_norm`'s time."""
        return x / torch.hypot(vector_norm(x, dim=1, keepdim=True), self._least_norm)
