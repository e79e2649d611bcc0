"""The text of a call, and the only right answer to it where there is one."""

from dataclasses import dataclass
from itertools import groupby

import msgspec

from lab.load.apis import APIS, Message
from lab.scenario.call import Call, Passage
from replica import script

_FILLER = " the tide comes in and the gate holds back what the town will not bear"


@dataclass(frozen=True)
class Prompts:
    model: str
    scripted: bool  # the replicas are the timing model, whose replies follow from the prompt
    bytes_per_token: float = 1

    def body(self, call: Call, **more: object) -> bytes:
        # A scripted reply ends by itself, at a length that the gateway cannot see.
        ceiling = (self.scripted and call.max_tokens) or call.output
        body = APIS[call.api].request(call, self._messages(call), ceiling)
        if not self.scripted:
            body["ignore_eos"] = True
        if call.sampling:
            body |= {field: value for field, value in call.sampling if value is not None}
        return msgspec.json.encode({"model": self.model, **body, **more})

    def expected(self, call: Call) -> str | None:
        return script.reply(self._text(call.question)) if self.scripted else None

    def _messages(self, call: Call) -> list[Message]:
        turns = [("user", self._text(call.question))]
        while call.previous:
            call = call.previous
            answer = self.expected(call) or self._text(Passage("assistant", "", call.output))
            turns += [("assistant", answer), ("user", self._text(call.question))]
        history = [
            (role, "".join(map(self._text, passages)))
            for role, passages in groupby(call.history, lambda passage: passage.role)
        ]
        return [{"role": role, "content": text} for role, text in history + turns[::-1]]

    def _text(self, passage: Passage) -> str:
        """Each character of an opening is taken for a token, as a digit is in most tokenizers."""
        opening = passage.opening
        ending = script.directive(passage.asks_for) if self.scripted and passage.asks_for else ""
        room = max(0, round((passage.tokens - len(opening) - len(ending)) * self.bytes_per_token))
        return opening + (_FILLER * (room // len(_FILLER) + 1))[:room] + ending
