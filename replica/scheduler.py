"""Continuous batching over integers, as in vLLM's V1 scheduler.

Each step has a budget of tokens. Running sequences take theirs first, in the order in which they
started; what is left starts waiting ones, whose prompts are prefilled in chunks beside the
decoding. Sequences are ranked by priority, if that policy is on, and then by arrival. Rank orders
the queue, and when a running sequence needs a block and there is none, the running one that ranks
last is preempted and later recomputed. A waiting sequence never evicts a running one.

There is no clock and no I/O here. In virtual time:

    while plan := scheduler.plan():
        now += timing.duration(plan)
        advanced = scheduler.commit(plan, [[0] * chunk.yields for chunk in plan])
"""

import itertools
from dataclasses import dataclass
from enum import StrEnum
from operator import attrgetter

from sortedcontainers import SortedKeyList

from replica.blocks import BlockPool
from replica.sequence import FAILED, Chunk, Finish, Plan, Sequence, Tokens

_RANK = attrgetter("rank")


class Policy(StrEnum):
    FCFS = "fcfs"
    PRIORITY = "priority"


@dataclass(slots=True)
class Counters:
    executions: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0  # as in vLLM: a sequence's whole prompt, at its first token
    prompt_tokens_cached: int = 0  # the cache hits among those
    prompt_tokens_computed: int = 0  # with recomputed and later aborted ones, without cache hits
    generation_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        max_seqs: int = 256,
        max_step_tokens: int = 512,
        tokens_per_step: int = 1,  # above 1: speculative decoding whose drafts are all accepted
        policy: Policy = Policy.FCFS,
    ) -> None:
        self.pool = pool
        self.max_seqs = max_seqs
        self.max_step_tokens = max_step_tokens
        self.tokens_per_step = tokens_per_step
        self.policy = policy
        self.counters = Counters()
        self.waiting: SortedKeyList[Sequence, tuple[int, int]] = SortedKeyList(key=_RANK)
        self.running: dict[Sequence, None] = {}  # an ordered set
        self._arrivals = itertools.count()

    def add(self, *sequences: Sequence, priority: int = 0) -> None:
        """Queue the sequences of one request."""
        if max(s.prompt_tokens + s.max_tokens for s in sequences) > self.pool.capacity_tokens:
            raise ValueError("a sequence could outgrow the whole KV cache")
        for sequence in sequences:
            sequence.rank = priority if self.policy is Policy.PRIORITY else 0, next(self._arrivals)
            self.waiting.add(sequence)
        self.counters.executions += 1

    def finish(self, sequence: Sequence, reason: Finish = "abort") -> None:
        """End a sequence wherever it is. This is safe between `plan` and `commit`."""
        sequence.finish = reason
        self.waiting.discard(sequence)
        self.running.pop(sequence, None)
        self.pool.release(sequence)

    def plan(self) -> Plan:
        """Choose the next step's work and reserve its blocks. Empty only if there is no work."""
        preemptions = self.counters.preemptions
        plan, budget = self._plan_running()
        # A step writes all of a layer's KV before it reads any, so a sequence may start from blocks
        # that are filled in that very step. This is how the `n` choices of a prompt share it.
        size = self.pool.block_size
        for chunk in plan:
            if chunk.end // size > chunk.sequence.published:
                self.pool.publish(chunk.sequence, chunk.end)
        if self.counters.preemptions > preemptions:  # KV is short, so nothing starts
            return plan or self.plan()
        while budget and (sequence := self._start_next()):
            # It was admitted with room for the tokens that it has, so it gets no drafts yet.
            allowed = min(budget, len(sequence.tokens) - sequence.computed)
            plan.append(chunk := self._chunk(sequence, allowed))
            self.pool.grow(sequence, chunk.end)
            self.pool.publish(sequence, chunk.end)
            budget -= chunk.end - chunk.start
        return plan

    def commit(self, plan: Plan, outputs: list[Tokens]) -> list[Sequence]:
        """Record a step, given each chunk's tokens. Returns the sequences that grew or failed."""
        advanced = []
        for chunk, tokens in zip(plan, outputs, strict=True):
            sequence = chunk.sequence
            if not chunk.decodes:
                self.counters.prompt_tokens_computed += chunk.end - chunk.start
            if tokens and tokens[0] == FAILED:
                for block in chunk.blocks:
                    self.pool.forget(block)
                if not sequence.finish:
                    self.finish(sequence, "error")
                    advanced.append(sequence)
                continue
            self.counters.generation_tokens += chunk.yields
            if not sequence.finish:
                sequence.computed = chunk.end
                if chunk.yields:
                    self._extend(sequence, tokens)
                    advanced.append(sequence)
        return advanced

    def _plan_running(self) -> tuple[Plan, int]:
        """The running sequences' chunks, and the budget that they leave."""
        chunks: dict[Sequence, Chunk] = {}
        budget, size = self.max_step_tokens, self.pool.block_size
        for sequence in list(self.running):
            if not budget:
                break
            if sequence not in self.running:  # preempted just now
                continue
            chunk = self._chunk(sequence, budget)
            while chunk.end > len(chunk.blocks) * size and not self.pool.grow(sequence, chunk.end):
                victim = self._preempt()
                if dropped := chunks.pop(victim, None):
                    budget += dropped.end - dropped.start
                if victim is sequence:
                    return list(chunks.values()), budget
            chunks[sequence] = chunk
            budget -= chunk.end - chunk.start
        return list(chunks.values()), budget

    def _chunk(self, sequence: Sequence, budget: int) -> Chunk:
        start, length = sequence.computed, len(sequence.tokens)
        if start == length - 1 and sequence.output_tokens:
            count = 1
            if self.tokens_per_step > 1:
                wanted = sequence.max_tokens - sequence.output_tokens
                count = min(self.tokens_per_step, wanted, budget)
            return Chunk(sequence, start, start + count, sequence.blocks, True, count)
        end = min(length, start + budget)
        return Chunk(sequence, start, end, sequence.blocks, False, int(end == length))

    def _start_next(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.max_seqs:
            return None
        if not self.pool.admit(self.waiting[0]):
            return None
        sequence = self.waiting.pop(0)
        self.running[sequence] = None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.counters.prefix_cache_hits += sequence.computed
            if self.pool.prefix_cache:
                self.counters.prefix_cache_queries += sequence.prompt_tokens
        return sequence

    def _preempt(self) -> Sequence:
        victim = max(self.running, key=_RANK)
        del self.running[victim]
        self.pool.release(victim)
        self.waiting.add(victim)
        self.counters.preemptions += 1
        return victim

    def _extend(self, sequence: Sequence, tokens: Tokens) -> None:
        if not sequence.output_tokens:
            self.counters.prompt_tokens += sequence.prompt_tokens
            self.counters.prompt_tokens_cached += sequence.cached_tokens or 0
        sequence.tokens.extend(tokens)
        sequence.output_tokens += len(tokens)
        if tokens[-1] in sequence.sampling.stop_tokens:
            self.finish(sequence, "stop")
        elif sequence.output_tokens >= sequence.max_tokens:
            self.finish(sequence, sequence.finish_at_limit)
