import asyncio

import pytest
import redis.asyncio

from tests.gateway.fleet.support import PATIENT, united


@pytest.fixture
def state(redis_server):
    return {"redis": {"url": redis_server.url, "timeout": PATIENT}, "timeouts": {"notice": "0s"}}


@pytest.fixture
async def client(redis_server):
    """For looking into Redis."""
    async with redis.asyncio.from_url(redis_server.url, protocol=2) as client:
        yield client


@pytest.fixture
def fleet(gateway):
    """Starts gateways with one policy, and waits until they know of each other."""

    async def start(*lone, size=2, **sections):
        gateways = await asyncio.gather(*(gateway(*lone, **sections) for _ in range(size)))
        await united(*gateways)
        return gateways

    return start
