"""Attention over a paged KV cache.

A step's tokens are the rows of one matrix. Chunks with the same number of tokens and about the same
length form a group, which attends in one padded, masked call: usually one group decodes, and each
prefill is a group of its own. Query heads that share a KV head attend as further rows of it, so it
is read only once. A group's blocks are copied side by side, shared ones once for each chunk, so a
group is kept within the size of one layer's cache.

A mask does not stop a NaN (0 x NaN is NaN), so padding never shows a sequence anyone else's data:
a block is zeroed when it is first written, and a short block table repeats its own first block.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from msgspec.structs import astuple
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
    history: Tensor  # room for a copy of those blocks, which all groups and layers use in turn
    keys: Tensor  # a view of `history`: [chunk, KV head, position, head width]
    values: Tensor  # likewise
    mask: Tensor  # to add to the scores

    def ends(self) -> Group:
        """The same group, with only each chunk's last row as a query."""
        each = (self.rows.stop - self.rows.start) // self.chunks
        rows = slice(self.rows.start + each - 1, self.rows.stop, each)
        return replace(self, rows=rows, mask=self.mask[:, :, -1:]) if each > 1 else self


@dataclass(frozen=True, slots=True)
class Batch:
    """A plan as tensors."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where each row's keys and values go in the cache
    last_rows: Tensor  # of each chunk, ascending
    order: Tensor  # for each chunk of the plan, its place in `last_rows`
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
        self._history = torch.empty_like(self._cache[0])
        # Every position's mask is a window on one row: zeros, and then as many infinities.
        span = shape.context + block_size
        row = torch.tensor([0, -torch.inf], device=device).repeat_interleave(span)
        self._masks = row.unfold(0, span, 1)

    def prepare(self, plan: Plan) -> Batch:
        """Lay a plan out in rows, group by group, and zero the blocks that it opens."""
        size = self._block_size
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        last_rows: list[int] = []
        order = [0] * len(plan)
        groups = []
        for members in self._partition(plan):
            first_row = len(tokens)
            for index in members:
                sequence, start, end, blocks, _, _ = astuple(plan[index])
                tokens += sequence.tokens[start:end]
                positions += range(start, end)
                slots += [blocks[at // size] * size + at % size for at in range(start, end)]
                order[index] = len(last_rows)
                last_rows.append(len(tokens) - 1)
            chunks = [plan[index] for index in members]
            groups.append(self._group(chunks, slice(first_row, len(tokens)), positions))

        if opened := [slot // size for slot in slots if slot % size == 0]:
            self._cache.index_fill_(1, self._tensor(opened), 0)
        return Batch(
            self._tensor(tokens),
            self._tensor(positions),
            self._tensor(slots),
            self._tensor(last_rows),
            self._tensor(order),
            groups,
        )

    def attend(self, layer: int, slots: Tensor, groups: list[Group], qkv: Tensor) -> Tensor:
        """Store every row's keys and values, and attend from the rows of `groups`.

        `qkv` is [row, query heads + key heads + value heads, head width]. Query heads, in it and in
        the result, take turns among the KV heads: head i belongs to KV head i % kv_heads.
        """
        heads, kv_heads, width = self._shape.heads, self._shape.kv_heads, self._shape.head_width
        queries, new = qkv.split_with_sizes((heads, 2 * kv_heads), 1)
        self._by_slot[layer].index_copy_(0, slots, new)
        outputs = []
        for group in groups:
            torch.index_select(self._by_block[layer], 0, group.blocks, out=group.history)
            folded = queries[group.rows].reshape(group.chunks, -1, kv_heads, width).transpose(1, 2)
            output = scaled_dot_product_attention(folded, group.keys, group.values, group.mask)
            outputs.append(output.transpose(1, 2).reshape(-1, heads * width))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _partition(self, plan: Plan) -> Iterator[list[int]]:
        alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, chunk in enumerate(plan):
            alike[chunk.end - chunk.start, (chunk.end // SHORT).bit_length()].append(index)
        for members in alike.values():
            most = len(self._history) // max(len(plan[index].blocks) for index in members)
            yield from (members[at : at + most] for at in range(0, len(members), most))

    def _group(self, chunks: list[Chunk], rows: slice, positions: list[int]) -> Group:
        longest = max(len(chunk.blocks) for chunk in chunks)
        tables: list[int] = []
        for chunk in chunks:
            tables += chunk.blocks + chunk.blocks[:1] * (longest - len(chunk.blocks))
        last, sharing = len(self._masks) - 2, self._shape.sharing
        windows = self._tensor([last - at for at in positions[rows] for _ in range(sharing)])
        mask = self._masks[:, : longest * self._block_size].index_select(0, windows)
        mask = mask.view(len(chunks), 1, -1, mask.shape[1])
        history = self._history[: len(tables)]
        by_head = history.view(len(chunks), -1, *self._cache.shape[3:]).transpose(1, 2)
        keys, values = by_head.chunk(2, dim=1)
        return Group(rows, len(chunks), self._tensor(tables), history, keys, values, mask)

    def _tensor(self, integers: list[int]) -> Tensor:
        """Several times as fast as `torch.tensor`, which inspects each element."""
        return torch.frombuffer(array("q", integers), dtype=torch.int64).to(self._device)
