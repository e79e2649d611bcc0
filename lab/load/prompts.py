"""The text of a call: its request body, and the only right answer where there is one."""

from dataclasses import dataclass
from typing import Any

import msgspec

from lab.scenario.plan import Call
from replica import script

_FILLER = " the tide comes in and the gate holds back what the town will not bear"


@dataclass(frozen=True)
class Prompts:
    model: str
    scripted: bool  # the replicas are the timing model, whose replies follow from the prompt
    bytes_per_token: float = 1

    def body(self, call: Call) -> bytes:
        body: dict[str, Any] = {"model": self.model, "messages": self._messages(call)}
        if self.scripted:  # the reply ends by itself, at a length that the gateway cannot see
            body["max_tokens"] = call.max_tokens or call.output
        else:
            body |= {"max_tokens": call.output, "ignore_eos": True}
        if call.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return msgspec.json.encode(body)

    def expected(self, call: Call) -> str | None:
        return script.reply(self._question(call)) if self.scripted else None

    def _messages(self, call: Call) -> list[dict[str, str]]:
        turns = [("user", self._question(call))]
        while call.previous:
            call = call.previous
            answer = self.expected(call) or self._text("", call.output)
            turns += [("assistant", answer), ("user", self._question(call))]
        if call.shared_prefix:
            turns.append(("system", self._text(call.shape, call.shared_prefix)))
        return [{"role": role, "content": text} for role, text in reversed(turns)]

    def _question(self, call: Call) -> str:
        ending = script.directive(call.output) if self.scripted else ""
        return self._text(call.id, call.prompt, ending)

    def _text(self, opening: str, tokens: int, ending: str = "") -> str:
        room = max(0, round(tokens * self.bytes_per_token) - len(opening) - len(ending))
        return opening + (_FILLER * (room // len(_FILLER) + 1))[:room] + ending
