"""Sends a call's output to an attempt on another gateway.

To its call, such a follower is one more attempt, whose output goes to Redis instead of a socket. So
nothing is written per token unless somebody is following, and only the owner decides who joins.

Redis disconnects a subscriber that falls behind. So at most one large piece is on its way to each
gateway, and no data follows a reply's head until that is acknowledged: the other gateway may have a
copy already.
"""

import asyncio
import contextlib
from collections.abc import Callable
from weakref import WeakValueDictionary

from gateway.calls.attempt import Caller
from gateway.calls.call import Line
from gateway.calls.output import AHEAD
from gateway.policy.reasons import Refused
from gateway.state.interface import State
from gateway.state.messages import KEEP_ALIVE, SILENCE, SMALL, HangUp, Join, Piece, Received


class Relays:
    def __init__(self, state: State, join: Callable[[Caller], Line | None]) -> None:
        self.tasks: dict[tuple[str, int], asyncio.Task[None]] = {}
        """By the follower, and its number for the line."""
        self._state = state
        self._join = join
        self._turns = WeakValueDictionary[str, asyncio.Lock]()
        self._receipts: dict[tuple[str, int], asyncio.Event] = {}
        state.on_change.append(self._peers_changed)
        state.handlers |= {
            Join: self._on_join,
            Received: self._on_received,
            HangUp: self._on_hang_up,
        }

    def _on_join(self, message: Join) -> None:
        caller = Caller(
            message.fingerprint, message.key, message.retries, message.timeout, message.silence
        )
        follower, number = message.sender, message.line
        line, error = None, None
        try:
            line = self._join(caller)
        except Refused as refused:
            error = refused.refusal
        if line is None:
            self._state.send(follower, Piece(self._state.name, number, 0, last=True, error=error))
            return

        def done(_: object) -> None:
            del self.tasks[follower, number]
            line.hang_up()

        self.tasks[follower, number] = asyncio.create_task(self._relay(line, message))
        self.tasks[follower, number].add_done_callback(done)

    async def _relay(self, line: Line, join: Join) -> None:
        reader, body = line.reader, memoryview(b"")
        piece = Piece(self._state.name, join.line, 0, joined=(line.call_id, line.joined))
        while await self._send(piece, join) and not piece.last:
            piece = Piece(piece.sender, join.line, piece.number + 1, error=reader.error)
            if body:
                piece.data, body = bytes(body[:AHEAD]), body[AHEAD:]
            else:
                try:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(KEEP_ALIVE):
                            if reader.answered:
                                piece.data = await reader.read()
                            else:
                                reply = await reader.reply()
                                piece.head = (reply.status, reply.headers, reply.body is None)
                                body = memoryview(reply.body or b"")
                except Refused as refused:
                    piece.error = refused.refusal
            piece.last = (reader.complete and not body) or piece.error is not None

    async def _send(self, piece: Piece, join: Join) -> bool:
        """False if the follower is gone."""
        follower, large = join.sender, len(piece.data) > SMALL
        piece.acknowledge = join.acknowledges and (large or piece.head is not None)
        if not piece.acknowledge:
            return await self._state.deliver(follower, piece)
        turn = (
            self._turns.setdefault(follower, asyncio.Lock()) if large else contextlib.nullcontext()
        )
        receipt = self._receipts[follower, piece.line] = asyncio.Event()
        try:
            async with turn, asyncio.timeout(SILENCE):
                return await self._state.deliver(follower, piece) and await receipt.wait()
        except TimeoutError:
            return False
        finally:
            del self._receipts[follower, piece.line]

    def _on_received(self, message: Received) -> None:
        if receipt := self._receipts.get((message.sender, message.line)):
            receipt.set()

    def _on_hang_up(self, message: HangUp) -> None:
        if task := self.tasks.get((message.sender, message.line)):
            task.cancel()

    def _peers_changed(self) -> None:
        for (follower, _), task in self.tasks.items():
            if follower not in self._state.peers:
                task.cancel()
