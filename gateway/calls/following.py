"""Joining a call that lives on another gateway.

To its owner, a follower is one more attempt, whose output goes to Redis instead of a socket. So
nothing is written per token unless somebody is following, and only the owner decides who joins.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from dataclasses import astuple, dataclass, field

from gateway.calls.attempt import Caller
from gateway.calls.call import Line
from gateway.calls.gossip import Gossip
from gateway.calls.output import Output, Reader, Reply
from gateway.calls.registry import check_same_request
from gateway.config.schema import Limits
from gateway.policy.budget import Hold
from gateway.policy.reasons import Reason, Refusal, Refused
from gateway.state.interface import Result, State
from gateway.state.messages import HangUp, Join, Piece

CLAIMS = 6  # enough to give up on two owners in turn
PIECE = 256 * 1024  # Redis disconnects a subscriber that is sent megabytes at once
KEEP_ALIVE = 1.0  # between pieces, so that a lost last one is noticed
LOST = Refusal(Reason.GATEWAY_LOST, retry_after=0.5)


@dataclass
class _Followed:
    owner: str
    output: Output
    first_piece: asyncio.Future[Piece | None]
    max_lag: int
    pieces: int = 0
    silence: asyncio.TimerHandle | None = None
    unstreamed: Reply | None = None
    body: bytearray = field(default_factory=bytearray)


class Following:
    def __init__(self, state: State, gossip: Gossip, join: Callable[[Caller], Line | None]) -> None:
        self._state = state
        self._gossip = gossip
        self._join_here = join
        self._numbers = itertools.count()
        self.followed: dict[int, _Followed] = {}
        self.relays: dict[tuple[str, int], asyncio.Task[None]] = {}
        state.on_change.append(self._peers_changed)
        state.handlers |= {Join: self._on_join, Piece: self._on_piece, HangUp: self._on_hang_up}

    async def find(self, caller: Caller, limits: Limits, hold: Hold) -> Line | None:
        """A line to the attempt's call elsewhere. With none, its key is now ours."""
        if caller.key is None:
            for owner in self._gossip.holders(caller.fingerprint):
                if line := await self._follow(owner, caller, limits, hold):
                    return line
            return None
        asked = disowned = ""
        for _ in range(CLAIMS):
            if (found := await self._state.claim(caller.key, disowned)) is None:
                break
            if isinstance(found, Result):
                return _replay(found, caller, hold)
            if line := await self._follow(found, caller, limits, hold):
                return line
            # Only a second no is final: at the first, it may have been about to open the call.
            asked, disowned = found, found if found == asked else ""
        return None

    async def _follow(self, owner: str, caller: Caller, limits: Limits, hold: Hold) -> Line | None:
        """A busy owner is waited for, as long as it is alive: not to would run the call twice."""
        number, output = (
            next(self._numbers),
            Output(limits.replay_call, Hold(hold.budget, hold.owner)),
        )
        reader, answer = Reader(output), asyncio.get_running_loop().create_future()
        self.followed[number] = followed = _Followed(owner, output, answer, limits.replay_call)
        self._expect_more(followed)
        join, line = Join(self._state.name, number, *astuple(caller)), None
        try:
            first = await answer if await self._state.deliver(owner, join) else None
            if first and first.joined:
                call_id, how = first.joined
                line = Line(reader, caller, call_id, how, lambda _: self._leave(number))
            elif first and first.error:
                raise Refused(first.error)
        finally:
            if line is None:
                reader.close()
                self._leave(number)
        return line

    def _leave(self, number: int) -> None:
        followed = self.followed.pop(number)
        followed.output.end(LOST)
        if followed.silence is not None:
            followed.silence.cancel()
        self._state.send(followed.owner, HangUp(self._state.name, number))

    def _on_piece(self, piece: Piece) -> None:
        followed = self.followed.get(piece.line)
        if followed is None:
            self._state.send(piece.sender, HangUp(self._state.name, piece.line))
            return
        output = followed.output
        if output.ended or piece.number != followed.pieces:
            self._end(followed, LOST)
            return
        followed.pieces += 1
        if not followed.first_piece.done():
            followed.first_piece.set_result(piece)
        self._expect_more(followed)
        if piece.head is not None:
            reply, streamed = Reply(*piece.head[:2], None), piece.head[2]
            if streamed:
                output.begin(reply)
            else:
                followed.unstreamed = reply
        if followed.unstreamed:
            followed.body += piece.data
            if piece.last:
                output.begin(followed.unstreamed._replace(body=bytes(followed.body)))
        elif piece.data:
            output.write(piece.data)
            if output.size - output.readers[0].position > followed.max_lag:
                self._end(followed, Refusal(Reason.SLOW_READER, "far behind its replica"))
        if piece.last:
            self._end(followed, piece.error)

    def _expect_more(self, followed: _Followed) -> None:
        if followed.silence is not None:
            followed.silence.cancel()
        loop = asyncio.get_running_loop()
        followed.silence = loop.call_later(5 * KEEP_ALIVE, self._end, followed, LOST)

    def _end(self, followed: _Followed, error: Refusal | None) -> None:
        followed.output.end(error)
        if not followed.first_piece.done():
            followed.first_piece.set_result(None)

    def _on_join(self, message: Join) -> None:
        caller = Caller(
            message.fingerprint, message.key, message.retries, message.timeout, message.silence
        )
        follower, number = message.sender, message.line
        line, error = None, None
        try:
            line = self._join_here(caller)
        except Refused as refused:
            error = refused.refusal
        if line is None:
            self._state.send(follower, Piece(self._state.name, number, 0, last=True, error=error))
            return

        def done(_: object) -> None:
            del self.relays[follower, number]
            line.hang_up()

        self.relays[follower, number] = asyncio.create_task(self._relay(line, follower, number))
        self.relays[follower, number].add_done_callback(done)

    async def _relay(self, line: Line, follower: str, number: int) -> None:
        reader, body = line.reader, memoryview(b"")
        piece = Piece(self._state.name, number, 0, joined=(line.call_id, line.joined))
        while await self._state.deliver(follower, piece) and not piece.last:
            piece = Piece(piece.sender, number, piece.number + 1)
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(KEEP_ALIVE):
                        if not reader.answered:
                            reply = await reader.reply()
                            piece.head = (reply.status, reply.headers, reply.body is None)
                            body = memoryview(reply.body or b"")
                        elif not body:
                            piece.data = await reader.read()
            except Refused as refused:
                piece.error = refused.refusal
            if body:
                piece.data, body = bytes(body[:PIECE]), body[PIECE:]
            piece.last = (reader.complete and not body) or piece.error is not None

    def _on_hang_up(self, message: HangUp) -> None:
        if task := self.relays.get((message.sender, message.line)):
            task.cancel()

    def end_all(self) -> None:
        for followed in self.followed.values():
            self._end(followed, Refusal(Reason.SHUTTING_DOWN, retry_after=0.5))

    def _peers_changed(self) -> None:
        for followed in self.followed.values():
            if followed.owner not in self._state.peers:
                self._end(followed, LOST)
        for (follower, _), task in self.relays.items():
            if follower not in self._state.peers:
                task.cancel()


def _replay(result: Result, caller: Caller, hold: Hold) -> Line:
    check_same_request(result.fingerprint, caller)
    output = Output(len(result.stream), Hold(hold.budget, hold.owner))
    output.begin(Reply(result.status, result.headers, result.body))
    output.write(result.stream)
    output.end()
    return Line(Reader(output), caller, result.call_id, "replay", lambda _: None)
