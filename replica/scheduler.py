"""Continuous batching over integers: first come, first served, as in vLLM's V1 scheduler.

Each step has a budget of tokens. Running sequences take theirs first, oldest first; what is left
starts waiting ones, whose prompts are prefilled in chunks beside the decoding. When KV runs out,
the youngest running sequence is preempted and later recomputed, so the oldest always progresses.

There is no clock and no I/O here. In virtual time:

    while plan := scheduler.plan():
        now += timing.duration(plan)
        advanced = scheduler.commit(plan, [0] * len(plan))
"""

from collections import OrderedDict
from dataclasses import dataclass

from replica.blocks import BlockPool
from replica.sequence import FAILED, Chunk, Finish, Plan, Sequence


@dataclass(slots=True)
class Counters:
    executions: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0  # as computed: recomputed and later aborted ones too, cache hits not
    generation_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0


class Scheduler:
    def __init__(self, pool: BlockPool, max_seqs: int = 256, max_step_tokens: int = 512) -> None:
        self.pool = pool
        self.max_seqs = max_seqs
        self.max_step_tokens = max_step_tokens
        self.counters = Counters()
        # Ordered sets, oldest first, so that an abort costs the same wherever its sequence is.
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}

    def add(self, sequence: Sequence) -> None:
        if sequence.prompt_tokens + sequence.max_tokens > self.pool.capacity_tokens:
            raise ValueError("the sequence could outgrow the whole KV cache")
        self.waiting[sequence] = None
        self.counters.executions += 1

    def finish(self, sequence: Sequence, reason: Finish = "abort") -> None:
        """End a sequence wherever it is. This is safe between `plan` and `commit`."""
        sequence.finish = reason
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self.pool.release(sequence, spoiled=reason == "error")

    def plan(self) -> Plan:
        """Choose the next step's work and reserve its blocks. Empty only if there is no work."""
        plan: Plan = []
        budget = self.max_step_tokens
        preemptions = self.counters.preemptions
        candidates = iter(list(self.running))
        while budget:
            sequence = next(candidates, None)
            short_of_kv = self.counters.preemptions > preemptions
            if sequence is None and not short_of_kv:
                sequence = self._start_next()
            if sequence is None or sequence not in self.running:  # or preempted just now
                break
            start, length = sequence.computed, len(sequence.tokens)
            end = min(length, start + budget)
            if not self._make_room(sequence, end):
                break
            decodes = start == length - 1 and sequence.output_tokens > 0
            samples = end == length
            plan.append(Chunk(sequence, start, end, sequence.blocks, decodes, samples))
            budget -= end - start
        return plan

    def commit(self, plan: Plan, tokens: list[int]) -> list[Sequence]:
        """Record a step, given a token per chunk. Returns the sequences that grew or failed."""
        advanced = []
        for (sequence, start, end, _, decodes, samples), token in zip(plan, tokens, strict=True):
            if not decodes:
                self.counters.prompt_tokens += end - start
            self.counters.generation_tokens += samples and token != FAILED
            if sequence.finish:
                continue
            if token == FAILED:
                self.finish(sequence, "error")
                advanced.append(sequence)
                continue
            sequence.computed = end
            self.pool.publish(sequence, start, end)
            if samples:
                self._append(sequence, token)
                advanced.append(sequence)
        return advanced

    def _start_next(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.max_seqs:
            return None
        sequence = next(iter(self.waiting))
        if not self.pool.admit(sequence):
            return None
        del self.waiting[sequence]
        self.running[sequence] = None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.counters.prefix_cache_hits += sequence.computed
            if self.pool.prefix_cache:
                self.counters.prefix_cache_queries += sequence.prompt_tokens
        return sequence

    def _make_room(self, sequence: Sequence, tokens: int) -> bool:
        """Preempt from the young end until the tokens fit, or the sequence itself had to go."""
        while not self.pool.grow(sequence, tokens):
            victim, _ = self.running.popitem()
            self.pool.release(victim)
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
            self.counters.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _append(self, sequence: Sequence, token: int) -> None:
        sequence.tokens.append(token)
        if token in sequence.sampling.stop_tokens:
            self.finish(sequence, "stop")
        elif sequence.output_tokens >= sequence.max_tokens:
            self.finish(sequence, sequence.finish_at_limit)
