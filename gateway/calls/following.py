"""Joining a call that lives on another gateway, or whose result is in Redis.

Until the reply begins, each attempt has a line of its own to the owner, which times its wait. After
that, all attempts on this gateway read one copy of the reply, which one of those lines feeds.
"""

import asyncio
import io
import itertools
from dataclasses import asdict
from functools import partial
from weakref import WeakValueDictionary

from gateway.calls.attempt import Caller
from gateway.calls.call import Line
from gateway.calls.gossip import Gossip
from gateway.calls.output import Output, Reader, Reply
from gateway.calls.registry import check_same_request
from gateway.config.schema import Limits
from gateway.policy.budget import Hold
from gateway.policy.reasons import Reason, Refusal, Refused
from gateway.state.interface import Result, State
from gateway.state.messages import SILENCE, HangUp, Join, Piece, Received

CLAIMS = 6  # enough to give up on two owners in turn
LOST = Refusal(Reason.GATEWAY_LOST, retry_after=0.5)


class _Copy(Output):
    """A call's output as it is known here. While it is `retained`, more attempts can read it."""

    call_id = fingerprint = ""

    @property
    def joinable(self) -> bool:
        return self.retained and not self.error and not self._hold.evicted


class _Feed(_Copy):
    """One that arrives in pieces."""

    def __init__(self, owner: str, number: int, max_lag: int, hold: Hold) -> None:
        super().__init__(max_lag, hold)
        self.owner = owner
        self.number = number
        self.pieces = 0
        self.first_piece: asyncio.Future[Piece | None] = asyncio.get_running_loop().create_future()
        self.silence: asyncio.TimerHandle | None = None
        self._unstreamed: Reply | None = None
        self._body = io.BytesIO()

    def add(self, piece: Piece) -> None:
        if piece.head is not None:
            reply, streamed = Reply(*piece.head[:2], None), piece.head[2]
            if streamed:
                self.begin(reply)
            else:
                self._unstreamed = reply
        if self._unstreamed:
            self._body.write(piece.data)
            self.expect(self._body.tell())
            if piece.last and not piece.error:
                self.begin(self._unstreamed._replace(body=self._body.getvalue()))
        elif piece.data:
            self.retained = self.retained and self.size <= self._max_lag
            if not self.write(piece.data):
                self.finish(Refusal(Reason.SLOW_READER, "far behind its replica"))
        if piece.last:
            self.finish(piece.error)

    def finish(self, error: Refusal | None) -> None:
        self.end(error)
        if self.silence is not None:
            self.silence.cancel()
        if not self.first_piece.done():
            self.first_piece.set_result(None)


class Following:
    def __init__(self, state: State, gossip: Gossip) -> None:
        self.followed: dict[int, _Feed] = {}
        self._state = state
        self._gossip = gossip
        self._numbers = itertools.count()
        self._by_call = WeakValueDictionary[str, _Feed]()
        self._results = WeakValueDictionary[str, _Copy]()  # by key
        self._claiming = WeakValueDictionary[str, asyncio.Lock]()
        state.on_change.append(self._peers_changed)
        state.handlers[Piece] = self._on_piece

    async def find(self, caller: Caller, limits: Limits, request: Hold) -> Line | None:
        """A line to the attempt's call elsewhere. With none, its key is now ours."""
        new_hold = partial(Hold, request.budget, request.owner)
        if caller.key is None:
            for owner in self._gossip.holders(caller.fingerprint):
                if line := await self._follow(owner, caller, limits, new_hold()):
                    return line
            return None
        asked = disowned = ""
        for _ in range(CLAIMS):
            found = await self._claim(caller, caller.key, disowned, new_hold())
            if not isinstance(found, str):
                return found
            if line := await self._follow(found, caller, limits, new_hold()):
                return line
            # Only a second no is final: at the first, it may have been about to open the call.
            asked, disowned = found, found if found == asked else ""
        return None

    def end_all(self) -> None:
        for feed in self.followed.values():
            feed.finish(Refusal(Reason.SHUTTING_DOWN, retry_after=0.5))

    async def _claim(
        self, caller: Caller, key: str, disowned: str, hold: Hold
    ) -> Line | str | None:
        """A line to the key's result, or its owner. A key's attempts take turns, to fetch once."""
        async with self._claiming.setdefault(key, asyncio.Lock()):
            copy = self._results.get(key)
            if copy and copy.joinable:
                check_same_request(copy.fingerprint, caller)
            else:
                try:
                    found = await self._state.claim(key, disowned, hold.require)
                    if not isinstance(found, Result):
                        return found
                    hold.require(0)  # which raises if it was evicted meanwhile
                finally:
                    hold.release()
                check_same_request(found.fingerprint, caller)
                copy = self._results[key] = _restore(found, hold)
        return Line(Reader(copy), caller, copy.call_id, "replay", self._hang_up)

    async def _follow(self, owner: str, caller: Caller, limits: Limits, hold: Hold) -> Line | None:
        """A busy owner is waited for, as long as it is alive: not to would run the call twice."""
        number = next(self._numbers)
        self.followed[number] = feed = _Feed(owner, number, limits.replay_call, hold)
        reader, line = Reader(feed), None
        self._expect_more(feed)
        join = Join(self._state.name, number, **asdict(caller), acknowledges=True)
        try:
            first = await feed.first_piece if await self._state.deliver(owner, join) else None
            if first and first.joined:
                line = Line(reader, caller, *first.joined, self._hang_up)
            elif first and first.error:
                raise Refused(first.error)
        finally:
            if line is None:
                reader.close()
                self._drop_if_unread(reader.output)
        return line

    def _hang_up(self, line: Line) -> None:
        self._drop_if_unread(line.reader.output)

    def _drop_if_unread(self, copy: Output) -> None:
        if copy.readers:
            return
        copy.retained = False
        if isinstance(copy, _Feed):
            del self.followed[copy.number]
            copy.finish(LOST)
            self._state.send(copy.owner, HangUp(self._state.name, copy.number))
        copy.account()

    def _on_piece(self, piece: Piece) -> None:
        feed = self.followed.get(piece.line)
        if feed is None or feed.ended:
            self._state.send(piece.sender, HangUp(self._state.name, piece.line))
            return
        if piece.number != feed.pieces:
            feed.finish(LOST)
            return
        feed.pieces += 1
        if piece.joined:
            feed.call_id = piece.joined[0]
        if not feed.first_piece.done():
            feed.first_piece.set_result(piece)
        if piece.head is not None:
            if (shared := self._by_call.get(feed.call_id)) and shared.joinable:
                feed.readers[0].move_to(shared)
                self._drop_if_unread(feed)
                return
            self._by_call[feed.call_id], feed.retained = feed, True
        self._expect_more(feed)
        feed.add(piece)
        if piece.acknowledge:
            self._state.send(piece.sender, Received(self._state.name, piece.line))

    def _expect_more(self, feed: _Feed) -> None:
        if feed.silence is not None:
            feed.silence.cancel()
        feed.silence = asyncio.get_running_loop().call_later(SILENCE, feed.finish, LOST)

    def _peers_changed(self) -> None:
        for feed in self.followed.values():
            if feed.owner not in self._state.peers:
                feed.finish(LOST)


def _restore(result: Result, hold: Hold) -> _Copy:
    copy = _Copy(len(result.stream), hold)
    copy.call_id, copy.fingerprint, copy.retained = result.call_id, result.fingerprint, True
    copy.begin(Reply(result.status, result.headers, result.body))
    copy.write(result.stream)
    copy.end()
    return copy
