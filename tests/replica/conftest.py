import pytest

from tests.replica.support import serving


@pytest.fixture
async def sim():
    async with serving() as client:
        yield client
