"""Decoding JSON that comes from a client or a replica.

A decoder recurses once for each level of nesting, as does the engine's after it, so the depth is
checked first.
"""

from collections.abc import Buffer, Callable
from itertools import accumulate
from typing import Any

import msgspec

MAX_DEPTH = 512  # real tool schemas stay under 30

_SLICE = 2**16  # of a document that is looked at in one step, which bounds the copies made
_STRIDE = 256  # brackets that are counted at once
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))


class Unreadable(ValueError):
    """The message says why, and quotes no value."""


def decode[T](data: bytes, decoder: Callable[[Buffer], T]) -> T:
    if len(data) > MAX_DEPTH and _too_deep(data):
        raise Unreadable(f"it nests deeper than {MAX_DEPTH} levels")
    try:
        return decoder(data)
    except msgspec.DecodeError as error:
        raise Unreadable(str(error)) from None
    except UnicodeDecodeError:
        raise Unreadable("it is not UTF-8") from None


def loads(data: bytes) -> Any:
    return decode(data, msgspec.json.decode)


def _too_deep(data: bytes) -> bool:
    """Linear in the length, and no byte is looked at from Python."""
    if len(data) < _SLICE and data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    depth, in_string, escape = 0, 0, b""
    for start in range(0, len(data), _SLICE):
        text = escape + data[start : start + _SLICE]
        if b"\\" in text:
            text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        elif in_string and b'"' not in text:
            continue  # as in an inline image
        escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        steps = b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
        for at in range(0, len(steps), _STRIDE):
            stride = steps[at : at + _STRIDE]
            opened = stride.count(1)
            may_exceed = depth + opened > MAX_DEPTH
            if may_exceed and depth + max(accumulate(memoryview(stride).cast("b"))) > MAX_DEPTH:
                return True
            depth += 2 * opened - len(stride)
    return False
