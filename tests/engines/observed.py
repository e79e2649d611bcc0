"""What an operator sees of a gateway."""

from tests.engines.vllm import PATIENCE
from tests.gateway.waiting import until


async def logged(gw, count=1):
    """The access log's record of the attempt that was the `count`th to end."""
    await until(lambda: len(gw.records) >= count, PATIENCE)
    return gw.records[count - 1]


def charged(record):
    return record.prompt_tokens, record.output_tokens


async def replicas(gw):
    return (await gw.status())["pools"]["m"]["replicas"]


async def replica_shows(gw, engine, /, **figures):
    """Wait until `/status` has these figures for the engine, and return all of its figures."""

    async def shown():
        replica = (await replicas(gw))[engine.url]
        return figures.items() <= replica.items() and replica

    return await until(shown, PATIENCE)
