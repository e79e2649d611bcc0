import threading
from math import inf

from replica.blocks import BlockPool
from replica.model import tinygpt
from replica.model.runner import TorchRunner
from replica.sequence import Chunk, Sequence


async def test_a_step_stays_on_the_event_loop_only_if_one_as_large_was_quick(monkeypatch):
    runner = TorchRunner(tinygpt.checkpoint(), BlockPool(1))
    monkeypatch.setattr(runner, "step", lambda plan: [threading.get_ident()])

    async def on_the_loop(size, *, quick):
        monkeypatch.setattr("replica.model.runner.QUICK", inf if quick else 0)
        plan = [Chunk(Sequence([0] * size, 1), 0, size, [0], False, True)]
        return await runner.run(plan) == [threading.get_ident()]

    assert not await on_the_loop(4, quick=True)
    assert await on_the_loop(4, quick=True)
    assert not await on_the_loop(5, quick=False)
    assert await on_the_loop(3, quick=False)
    assert not await on_the_loop(3, quick=False)
    assert await on_the_loop(2, quick=True)
