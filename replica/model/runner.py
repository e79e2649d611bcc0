"""The runner of a real model. A step that may be slow gets a thread, so that HTTP is answered."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from replica.blocks import BlockPool
from replica.errors import StartupError
from replica.model import hub, tinygpt
from replica.model.checkpoint import Checkpoint
from replica.model.llama import Llama
from replica.model.sampler import sample
from replica.request import Prompt, Request
from replica.sequence import Plan, Sampling, Sequence, Tokens

UNSAYABLE = -1e9  # added to a logit; finite, so that an infinity always means a fault
QUICK = 0.002  # seconds; a shorter step is not worth the 0.1 ms of going to a thread and back


class TorchRunner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        pool: BlockPool,
        context: int | None = None,
        device: str = "cpu",
        threads: int = 1,
    ) -> None:
        self.tokenizer = checkpoint.tokenizer
        self.context = context or checkpoint.shape.context
        self.model = Llama(checkpoint, pool.blocks, pool.block_size, torch.device(device))
        self._mask = torch.full([checkpoint.shape.vocabulary], UNSAYABLE, device=device)
        self._mask[list(checkpoint.sayable or range(checkpoint.shape.vocabulary))] = 0
        self._thread = ThreadPoolExecutor(1, "step", torch.set_num_threads, (threads,))
        self._quick_size = 0  # in tokens: steps up to this size have been quick

    def sequences(self, request: Request, prompt: Prompt) -> list[Sequence]:
        sampling = Sampling(
            temperature=1.0 if request.temperature is None else request.temperature,
            top_p=request.top_p or 1.0,
            seed=random.getrandbits(64) if request.seed is None else request.seed,
            stop_tokens=frozenset() if request.ignore_eos else self.tokenizer.stop_tokens,
        )
        return [
            Sequence(prompt.tokens, prompt.max_tokens, replace(sampling, seed=seed))
            for seed in range(sampling.seed, sampling.seed + request.samples)
        ]

    async def run(self, plan: Plan) -> list[Tokens]:
        size, began = sum(chunk.end - chunk.start for chunk in plan), time.perf_counter()
        if size <= self._quick_size:
            tokens = self.step(plan)
        else:
            tokens = await asyncio.wrap_future(self._thread.submit(self.step, plan))
        if time.perf_counter() - began < QUICK:
            self._quick_size = max(self._quick_size, size)
        else:
            self._quick_size = min(self._quick_size, size - 1)
        return tokens

    def step(self, plan: Plan) -> list[Tokens]:
        with torch.inference_mode():
            logits = self.model.logits(plan).add_(self._mask)
            return [[token] for token in sample(logits, [chunk.sequence for chunk in plan])]


def load(
    model: str, pool: BlockPool, context: int | None, device: str, threads: int
) -> TorchRunner:
    if device == "cuda" and not torch.cuda.is_available():
        raise StartupError("--device cuda needs a GPU and a CUDA build of torch")
    torch.set_num_threads(threads)
    _keep_freed_memory()
    checkpoint = tinygpt.checkpoint() if model == "tinygpt" else hub.checkpoint(model)
    if context and context > checkpoint.shape.context:
        raise StartupError(f"--max-context is over this model's {checkpoint.shape.context} tokens")
    return TorchRunner(checkpoint, pool, context, device, threads)


def _keep_freed_memory() -> None:
    """Spare each prefill step thousands of page faults on the memory that the last one freed.

    glibc keeps up to twice the largest block, under 32 MiB, that it has seen freed: see the dynamic
    threshold in mallopt(3). This block is never touched, so other allocators lose nothing by it.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)
