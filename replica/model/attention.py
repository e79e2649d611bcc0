"""Attention over a paged KV cache.

A step's tokens are the rows of one matrix. Chunks with the same number of tokens and about the same
length form a group, which attends in one padded, masked call: usually one group decodes, and each
prefill is a group of its own.

A mask does not stop a NaN (0 x NaN is NaN), so padding never shows a sequence anyone else's data:
a block is zeroed when it is first written, and a short block table repeats its own first block.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from replica.model.checkpoint import Shape
from replica.sequence import Chunk, Plan

SHORT = 256  # tokens; below this, padding costs less than another group would


@dataclass(frozen=True, slots=True)
class Group:
    rows: slice
    chunks: int
    blocks: Tensor  # the chunks' block tables, padded to one length, end to end
    mask: Tensor  # to add to the scores


@dataclass(frozen=True, slots=True)
class Batch:
    """A plan as tensors."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where each row's keys and values go in the cache
    last_rows: Tensor  # of each chunk, in the plan's order
    groups: list[Group]


class PagedAttention:
    def __init__(self, shape: Shape, blocks: int, block_size: int, device: torch.device) -> None:
        self._shape = shape
        self._block_size = block_size
        self._device = device
        slot = (2 * shape.kv_heads, shape.head_width)  # the key heads, then the value heads
        self._cache = torch.empty(shape.layers, blocks, block_size, *slot, device=device)
        self._by_block = self._cache.unbind()
        self._by_slot = self._cache.flatten(1, 2).unbind()

    def prepare(self, plan: Plan) -> Batch:
        """Lay a plan out in rows, group by group, and zero the blocks that it opens."""
        alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, chunk in enumerate(plan):
            alike[chunk.end - chunk.start, (chunk.end // SHORT).bit_length()].append(index)

        size = self._block_size
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        last_rows = [0] * len(plan)
        groups = []
        for members in alike.values():
            first_row = len(tokens)
            for index in members:
                sequence, start, end, blocks, _, _ = plan[index]
                tokens += sequence.tokens[start:end]
                positions += range(start, end)
                slots += [blocks[at // size] * size + at % size for at in range(start, end)]
                last_rows[index] = len(tokens) - 1
            chunks = [plan[index] for index in members]
            groups.append(self._group(chunks, slice(first_row, len(tokens)), positions))

        if opened := [slot // size for slot in slots if slot % size == 0]:
            self._cache.index_fill_(1, self._tensor(opened), 0)
        return Batch(
            self._tensor(tokens),
            self._tensor(positions),
            self._tensor(slots),
            self._tensor(last_rows),
            groups,
        )

    def attend(self, layer: int, batch: Batch, qkv: Tensor) -> Tensor:
        """Store and attend. `qkv` is [row, query heads + key heads + value heads, head width]."""
        heads, kv_heads, width = self._shape.heads, self._shape.kv_heads, self._shape.head_width
        self._by_slot[layer].index_copy_(0, batch.slots, qkv[:, heads:])
        outputs = []
        for group in batch.groups:
            history = self._by_block[layer].index_select(0, group.blocks)
            history = history.view(group.chunks, -1, 2 * kv_heads, width).transpose(1, 2)
            # Query heads that share a KV head become further rows of it, so it is read only once.
            folded = (group.chunks, -1, kv_heads, heads // kv_heads * width)
            queries = qkv[group.rows, :heads].view(folded).transpose(1, 2)
            output = scaled_dot_product_attention(
                queries.reshape(group.chunks, kv_heads, -1, width),
                history[:, :kv_heads],
                history[:, kv_heads:],
                group.mask,
            )
            outputs.append(output.reshape(queries.shape).transpose(1, 2).reshape(-1, heads * width))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _group(self, chunks: list[Chunk], rows: slice, positions: list[int]) -> Group:
        longest = max(len(chunk.blocks) for chunk in chunks)
        tables: list[int] = []
        for chunk in chunks:
            tables += chunk.blocks + chunk.blocks[:1] * (longest - len(chunk.blocks))
        sharing = self._shape.heads // self._shape.kv_heads
        query_at = self._tensor(positions[rows]).repeat_interleave(sharing)
        key_at = torch.arange(longest * self._block_size, device=self._device)
        mask = torch.where(key_at > query_at.view(len(chunks), 1, -1, 1), -torch.inf, 0.0)
        return Group(rows, len(chunks), self._tensor(tables), mask)

    def _tensor(self, integers: list[int]) -> Tensor:
        return torch.tensor(integers, dtype=torch.int64, device=self._device)
