"""Server-sent events: cutting a byte stream into whole events, without changing a byte."""

import re

import msgspec

MAX_LINES = 2**14  # of one event. Engines write one or two
_CR = ord("\r")
_BLANK_LINE = re.compile(rb"(?:\n\r?\n|\r\r)[\r\n]*+")  # with any that follow it


class Splitter:
    def __init__(self) -> None:
        self.rest = bytearray()
        """The beginning of an event that is not whole yet."""

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes, each with its closing blank line."""
        if not self.rest and _is_one_line(data):
            return [data]
        rest, events, start = self.rest, [], 0
        searched = max(len(rest) - 2, 0)
        rest += data
        while match := _BLANK_LINE.search(rest, searched):
            searched = match.end()
            events.append(bytes(rest[start:searched]))
            start = searched
        del rest[:start]
        return events

    def finish(self) -> list[bytes]:
        """What is left at the end, if it is harmless. Half an event is dropped, as clients do."""
        rest = bytes(self.rest) if len(self.rest) < MAX_LINES else b""
        return [rest] if rest and (rest.isspace() or data_of(rest) == b"[DONE]") else []


def data_of(event: bytes) -> bytes:
    """An event's data. A comment has none."""
    if event.startswith(b"data:") and _is_one_line(event):
        return event[5:].strip()
    if len(event) > MAX_LINES:
        event = event.strip()
        if event.count(b"\n") + event.count(b"\r") > MAX_LINES:
            return event  # no JSON, so it is passed on unread
    return b"\n".join([line[5:] for line in event.splitlines() if line[:5] == b"data:"]).strip()


def encode(data: object, name: str | None = None) -> bytes:
    head = f"event: {name}\n".encode() if name else b""
    return b"%sdata: %s\n\n" % (head, msgspec.json.encode(data))


def _is_one_line(data: bytes) -> bool:
    """Whether this is one whole event of one line, as nearly every read is."""
    return data[data.find(b"\n") :] == b"\n\n" and _CR not in data
