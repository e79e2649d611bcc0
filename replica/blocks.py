"""KV memory in fixed-size blocks, with a prefix cache (the design of vLLM's V1 block pool).

Invariant: a block is either held by one or more sequences or free. A full block is named by a hash
of its tokens and all before them. It keeps that name while it is free, so a later sequence with the
same prefix can claim it, until it is the least recently freed block and is handed out again.
"""

from collections import OrderedDict
from itertools import takewhile

from xxhash import xxh3_64_intdigest

from replica.sequence import Sequence


class BlockPool:
    def __init__(self, blocks: int, block_size: int = 16, *, prefix_cache: bool = True) -> None:
        self.blocks = blocks
        self.block_size = block_size
        self.prefix_cache = prefix_cache
        self._holders = [0] * blocks
        self._free = OrderedDict.fromkeys(range(blocks))  # the next to be handed out comes first
        self._by_hash: dict[int, int] = {}
        self._hash_of: dict[int, int] = {}

    @property
    def capacity_tokens(self) -> int:
        return self.blocks * self.block_size

    @property
    def usage(self) -> float:
        """The share of blocks that are held. Cached blocks that nobody holds count as free."""
        return 1 - len(self._free) / self.blocks

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence its cached prefix, provided that the rest of its tokens fit too."""
        lacking = self._blocks_for(len(sequence.tokens)) - len(self._free)
        # The lacking blocks must be shared with running sequences. The head of the queue is tried
        # at every step, so look at the last of those blocks before walking a long prefix.
        if lacking > 0 and not self._is_held(sequence, lacking - 1):
            return False
        prefix = self._cached_prefix(sequence)
        if lacking > sum(self._holders[block] > 0 for block in prefix):
            return False
        for block in prefix:
            self._holders[block] += 1
            self._free.pop(block, None)
        sequence.blocks = prefix
        sequence.published = len(prefix)
        sequence.computed = len(prefix) * self.block_size
        return True

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Extend a sequence's blocks to hold so many tokens, or change nothing."""
        missing = self._blocks_for(tokens) - len(sequence.blocks)
        if missing > len(self._free):
            return False
        for _ in range(missing):
            block, _ = self._free.popitem(last=False)
            self.forget(block)
            self._holders[block] = 1
            sequence.blocks.append(block)
        return True

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Offer to other sequences the full blocks among a sequence's first so many tokens."""
        hashes = self._hashes(sequence)
        full = min(tokens // self.block_size, len(hashes))
        for index in range(sequence.published, full):
            name, block = hashes[index], sequence.blocks[index]
            if self._by_hash.setdefault(name, block) == block:
                self._hash_of[block] = name
        sequence.published = full

    def release(self, sequence: Sequence) -> None:
        """Take back a sequence's blocks. Its tail is evicted first: fewer prompts share it."""
        for block in reversed(sequence.blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free[block] = None
                if block not in self._hash_of:
                    self._free.move_to_end(block, last=False)
        sequence.blocks = []
        sequence.computed = sequence.published = 0

    def forget(self, block: int) -> None:
        """Take a block out of the prefix cache."""
        if block in self._hash_of:
            del self._by_hash[self._hash_of.pop(block)]

    def _is_held(self, sequence: Sequence, index: int) -> bool:
        """Whether a running sequence holds the block that this one needs at an index."""
        hashes = self._hashes(sequence)
        block = self._by_hash.get(hashes[index]) if index < len(hashes) else None
        return block is not None and self._holders[block] > 0

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        # The last token is always computed, since its logits are needed.
        names = self._hashes(sequence)[: (len(sequence.tokens) - 1) // self.block_size]
        return [self._by_hash[name] for name in takewhile(self._by_hash.__contains__, names)]

    def _hashes(self, sequence: Sequence) -> list[int]:
        """The names of a sequence's full blocks. Without a prefix cache, blocks have none."""
        hashes, tokens, size = sequence.hashes, sequence.tokens, self.block_size
        if self.prefix_cache:
            name = hashes[-1] if hashes else 0
            for end in range((len(hashes) + 1) * size, len(tokens) + 1, size):
                hashes.append(name := xxh3_64_intdigest(tokens[end - size : end], name))
        return hashes

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
