"""KV memory in fixed-size blocks, with a prefix cache (the design of vLLM's V1 block pool).

Invariant: a block is either held by one or more sequences or free. A full block is named by a hash
of its tokens and all before them. It keeps that name while it is free, so a later sequence with the
same prefix can claim it, until it is the least recently freed block and is handed out again.
"""

from collections import OrderedDict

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
        prefix = self._cached_prefix(sequence)
        shared = sum(self._holders[block] > 0 for block in prefix)
        if self._blocks_for(len(sequence.tokens)) - shared > len(self._free):
            return False
        for block in prefix:
            self._holders[block] += 1
            self._free.pop(block, None)
        sequence.blocks = prefix
        sequence.computed = len(prefix) * self.block_size
        return True

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Extend a sequence's blocks to hold so many tokens, or change nothing."""
        missing = self._blocks_for(tokens) - len(sequence.blocks)
        if missing > len(self._free):
            return False
        for _ in range(missing):
            block, _ = self._free.popitem(last=False)
            self._forget(block)
            self._holders[block] = 1
            sequence.blocks.append(block)
        return True

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offer to later sequences the blocks that computing `tokens[start:end]` has filled."""
        if not self.prefix_cache:
            return
        for index in range(start // self.block_size, end // self.block_size):
            name, block = self._hash(sequence, index), sequence.blocks[index]
            if self._by_hash.setdefault(name, block) == block:
                self._hash_of[block] = name

    def release(self, sequence: Sequence, *, spoiled: bool = False) -> None:
        """Take back a sequence's blocks. Its tail is evicted first: fewer prompts share it."""
        for block in reversed(sequence.blocks):
            if spoiled:
                self._forget(block)
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hash_of)
        sequence.blocks = []
        sequence.computed = 0

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        # The last token is always computed, since its logits are needed.
        candidates = (len(sequence.tokens) - 1) // self.block_size if self.prefix_cache else 0
        prefix = []
        for index in range(candidates):
            block = self._by_hash.get(self._hash(sequence, index))
            if block is None:
                break
            prefix.append(block)
        return prefix

    def _hash(self, sequence: Sequence, index: int) -> int:
        hashes = sequence.hashes
        while len(hashes) <= index:
            start = len(hashes) * self.block_size
            tokens = sequence.tokens[start : start + self.block_size]
            hashes.append(xxh3_64_intdigest(tokens, seed=hashes[-1] if hashes else 0))
        return hashes[index]

    def _forget(self, block: int) -> None:
        if block in self._hash_of:
            del self._by_hash[self._hash_of.pop(block)]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
