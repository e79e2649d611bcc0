"""Whitespace at the end of a broken stream reaches the client once, whatever the chat template."""

import json

import pytest
from aiohttp import web

from tests.gateway.engine import Engine
from tests.gateway.waiting import until

REPLY = "def f():\n    pass"


class Templated(Engine):
    """Says `REPLY`, a character a token, from wherever its template leaves the prompt."""

    def __init__(self, template, breaks):
        super().__init__()
        self._template, self._breaks = template, breaks

    async def _handle(self, request):
        if request.path != "/tokenize":
            return await super()._handle(request)
        fields = await request.json()
        text = fields.get("prompt") or self._template(fields["messages"][-1]["content"])
        return web.json_response({"tokens": list(map(ord, text))})

    async def answer(self, call):
        async def send(**chunk):
            await call.send(b"data: %s\n\n" % json.dumps(chunk).encode())

        given = len("".join(self._template(m["content"]) for m in call.json["messages"][1:]))
        end = self._breaks.pop() if self._breaks else None
        text = REPLY[given:end][: call.json["max_tokens"]]
        for character in text:
            await send(choices=[{"delta": {"content": character}}])
        if end:
            return call.cut()
        usage = {"prompt_tokens": 2 + given, "completion_tokens": len(text)}
        return await send(choices=[{"delta": {}, "finish_reason": "length"}], usage=usage)


@pytest.mark.parametrize("template", [str, str.strip])
@pytest.mark.parametrize("seam", [4, 8, 9, 11, 13])
async def test_whitespace_at_the_seam(gateway, template, seam):
    breaks = [seam]
    engines = [await Templated(template, breaks).start() for _ in range(2)]
    try:
        gw = await gateway(*engines)
        await until(lambda: all(member.continues for member in gw.core.fleet.members.values()))
        answer = await gw.chat(stream=True, max_tokens=15)
    finally:
        for engine in engines:
            await engine.kill()
    assert (answer.text, breaks) == (REPLY[:15], [])
    assert answer.events[-1]["usage"] == {"prompt_tokens": 2, "completion_tokens": 15}
