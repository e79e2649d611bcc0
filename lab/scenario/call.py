"""One call of a drill, in tokens. Its text is written when it is sent."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from lab.scenario.schema import Api, Priority, RetryBudget, Sampling


class Passage(NamedTuple):
    """A stretch of a prompt. Passages with the same opening are prefixes of one text."""

    role: Literal["system", "user", "assistant"]
    opening: str
    tokens: int
    asks_for: int = 0  # a question: the length of the reply


@dataclass(slots=True)
class Call:
    id: str  # opens the prompt, so that no two calls share a prefix by accident
    prompt: int  # tokens new in this call
    output: int
    at: float = 0  # in a closed loop, set when it is sent
    phase: str = ""
    group: str = ""  # the scenario's tenant...
    tenant: str = ""  # ...and which of its `count` this is
    priority: Priority = "normal"
    shape: str = ""
    max_tokens: int | None = None
    history: tuple[Passage, ...] = ()  # what the prompt begins with
    previous: Call | None = None  # the conversation's last turn, repeated with its reply
    api: Api = "chat"
    tools: bool = False
    sampling: Sampling | None = None
    n: int = 1
    stream: bool = True
    timeout: float = 600
    attempts: int = 1
    backoff: float = 0
    retry_budget: RetryBudget | None = None
    key: str | None = None
    bypass: bool = False
    disconnect_after: float | None = None
    user: int | None = None  # in a closed loop: who makes it...
    pause: float = 0  # ...and how long after their last call has ended
    session: str | None = None  # told only to the peers that need it
    ends_session: bool = False

    @property
    def question(self) -> Passage:
        return Passage("user", self.id, self.prompt, self.output)

    @property
    def shared_prefix(self) -> int:
        return sum(passage.tokens for passage in self.history)

    @property
    def context(self) -> int:
        """Tokens before the new prompt: those that another call may have left in a cache."""
        return self.previous.size if self.previous else self.shared_prefix

    @property
    def size(self) -> int:
        return self.context + self.prompt + self.output * self.n
