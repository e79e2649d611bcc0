"""What must be learned of an engine before it is loaded: its model, and the size of its tokens."""

import secrets
from dataclasses import replace

import aiohttp

from lab.errors import LabError
from lab.load.client import Client, bearer
from lab.load.prompts import Prompts
from lab.scenario.call import Call

_SHORT, _LONG = 32, 312  # bytes. Their difference leaves out the chat template


async def prompts_for(url: str, model: str | None, key: str | None) -> Prompts:
    """Two short calls tell how many bytes of a prompt make a token there."""
    prompts = Prompts(model or await _first_model(url, key), scripted=False)
    async with Client(lambda _: url, {"": bearer(key)}, prompts) as client:
        opening = secrets.token_hex(6)
        short, long = [await client.make(Call(opening, size, 1)) for size in (_SHORT, _LONG)]
    for record in (short, long):
        if not record.delivered:
            raise LabError(f"{url} failed a short chat completion: {record.failures[0].reason}")
        if not record.usage:
            raise LabError(f"{url} sends no `usage` in a stream, so tokens cannot be counted")
    ratio = (_LONG - _SHORT) / max(long.prompt_tokens - short.prompt_tokens, 1)
    return replace(prompts, bytes_per_token=ratio)


async def _first_model(url: str, key: str | None) -> str:
    try:
        async with aiohttp.request(
            "GET",
            f"{url}/v1/models",
            headers=bearer(key),
            timeout=aiohttp.ClientTimeout(5),
            raise_for_status=True,
        ) as response:
            return str((await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError) as error:
        raise LabError(f"cannot read {url}/v1/models: {str(error) or 'timed out'}") from None
    except ValueError, LookupError, TypeError:
        raise LabError(f"{url}/v1/models names no model: give --model") from None
