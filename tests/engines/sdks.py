"""One way to ask each of the four generating APIs, through the official SDKs and nothing else."""

import asyncio
import json
from dataclasses import dataclass, field

import anthropic
import openai
import pytest

from tests.engines.vllm import PATIENCE
from tests.gateway.harness import chat
from tests.gateway.waiting import until

APIS = ("chat", "completions", "responses", "messages")
ERRORS = (openai.APIError, anthropic.APIError)

every_api = pytest.mark.parametrize("api", APIS)
every_chat_api = pytest.mark.parametrize("api", ["chat", "responses", "messages"])
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@dataclass
class Reply:
    """What the client has of a call so far. Await it for the whole."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list = field(default_factory=list)
    """Each one's name and parsed arguments."""
    finish: str | None = None
    """In the API's own words."""
    usage: tuple | None = None
    """Prompt and output tokens."""
    task: asyncio.Task | None = field(default=None, compare=False, repr=False)

    def __await__(self):
        yield from self.task.__await__()
        return self

    async def begun(self):
        await until(lambda: self.text or self.reasoning or self.task.done(), PATIENCE)
        assert not self.task.done(), self.task.result()
        return self

    async def hang_up(self):
        self.task.cancel()
        await asyncio.wait([self.task])


class Sdks:
    def __init__(self, url, key):
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, auth_token=key, max_retries=0)
        self._replies = []

    async def __aexit__(self, *_):
        for reply in self._replies:
            await reply.hang_up()
        await self.openai.close()
        await self.anthropic.close()

    def ask(self, api, prompt, *, stream=False, limit=1000, tools=None, headers=None, **body):
        """Sends it at once. `tools` maps names to schemas, and `body` goes as it is."""
        reply = Reply()
        options = {"model": "m", "extra_headers": headers, "extra_body": body}
        read = getattr(self, f"_{api}")
        reply.task = asyncio.create_task(read(reply, prompt, stream, limit, tools or {}, options))
        self._replies.append(reply)
        return reply

    async def _chat(self, reply, prompt, stream, limit, tools, options):
        tools = [{"type": "function", "function": _function(*tool)} for tool in tools.items()]
        options |= chat(prompt, max_tokens=limit, tools=tools or openai.omit)
        answer = await self.openai.chat.completions.create(**options, **_counted(stream))
        calls = []
        async for part in _parts(answer, stream):
            for choice in part.choices:
                said = choice.delta if stream else choice.message
                reply.text += said.content or ""
                reply.reasoning += getattr(said, "reasoning", None) or ""
                for call in said.tool_calls or ():
                    if call.function.name:
                        calls.append([call.function.name, ""])
                    calls[-1][1] += call.function.arguments or ""
            _note_ending(reply, part)
        reply.tool_calls = [(name, json.loads(arguments)) for name, arguments in calls]

    async def _completions(self, reply, prompt, stream, limit, tools, options):
        options |= {"prompt": prompt, "max_tokens": limit}
        answer = await self.openai.completions.create(**options, **_counted(stream))
        async for part in _parts(answer, stream):
            reply.text += "".join(choice.text for choice in part.choices)
            _note_ending(reply, part)

    async def _responses(self, reply, prompt, stream, limit, tools, options):
        tools = [{"type": "function", **_function(*tool)} for tool in tools.items()]
        options |= {"input": prompt, "max_output_tokens": limit, "tools": tools or openai.omit}
        response = await self.openai.responses.create(**options, stream=stream)
        if stream:
            async with response as events:
                async for event in events:
                    if event.type == "response.output_text.delta":
                        reply.text += event.delta
                    response = getattr(event, "response", None)
        else:
            reply.text = response.output_text
        for item in response.output:
            if item.type == "reasoning":
                reply.reasoning += "".join(part.text for part in item.content)
            elif item.type == "function_call":
                reply.tool_calls.append((item.name, json.loads(item.arguments)))
        reply.finish = response.status
        reply.usage = response.usage.input_tokens, response.usage.output_tokens

    async def _messages(self, reply, prompt, stream, limit, tools, options):
        tools = [{"name": name, "input_schema": schema} for name, schema in tools.items()]
        options |= chat(prompt, max_tokens=limit, tools=tools or anthropic.omit)
        if stream:
            async with self.anthropic.messages.stream(**options) as events:
                async for text in events.text_stream:
                    reply.text += text
                message = await events.get_final_message()
        else:
            message = await self.anthropic.messages.create(**options)
        blocks, usage = message.content, message.usage
        reply.text = "".join(block.text for block in blocks if block.type == "text")
        reply.reasoning = "".join(block.thinking for block in blocks if block.type == "thinking")
        reply.tool_calls = [(b.name, b.input) for b in blocks if b.type == "tool_use"]
        reply.finish = message.stop_reason
        cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        reply.usage = usage.input_tokens + cached, usage.output_tokens


def _function(name, schema):
    return {"name": name, "parameters": schema}


def _counted(stream):
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {}


async def _parts(answer, stream):
    if not stream:
        yield answer
        return
    async with answer:
        async for chunk in answer:
            yield chunk


def _note_ending(reply, part):
    for choice in part.choices:
        reply.finish = choice.finish_reason or reply.finish
    if part.usage:
        reply.usage = part.usage.prompt_tokens, part.usage.completion_tokens
