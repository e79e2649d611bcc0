"""Decoding JSON that comes from a client or a replica.

A decoder recurses once for each level of nesting, as does the engine's after it, so the depth is
checked first. Otherwise whatever the engines' own parser takes is taken.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Buffer, Callable, Iterator
from itertools import accumulate
from typing import Any

import msgspec

MAX_DEPTH = 512  # real tool schemas stay under 30

_SLICE = 2**16  # of a document that is looked at in one step, which bounds the copies made
_LARGE = 2**22  # bytes of a document that is not worth copying
_STRIDE = 256  # brackets that are counted at once
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_STRING = re.compile(rb'"[^"]*+(?:(?<=\\)"[^"]*+)*+"?')  # no escaped backslash may end it
# Python's parser, which the engines use, takes these too. Each has a stand-in of its length.
_MASKS = (
    ((b"\\ud", b"\\u0"), (b"\\uD", b"\\u0")),  # half of a surrogate pair
    ((b"NaN", b"0.0"), (b"Infinity", b"1.000000")),
)


class Unreadable(ValueError):
    """The message says why, and quotes no value."""


class Misshapen(Unreadable):
    """A value has a type that the decoder does not expect."""


def decode[T](data: bytes, decoder: Callable[[Buffer], T]) -> T:
    """`Raw` fields are exact. Other values may be stand-ins for what strict JSON lacks."""
    if len(data) > MAX_DEPTH and _too_deep(data):
        raise Unreadable(f"it nests deeper than {MAX_DEPTH} levels")
    try:
        try:
            return decoder(data)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return _decode_leniently(data, decoder)
    except msgspec.ValidationError as error:
        raise Misshapen(str(error)) from None
    except msgspec.DecodeError as error:
        raise Unreadable(str(error)) from None
    except UnicodeDecodeError:
        raise Unreadable("it is not UTF-8") from None


def loads(data: bytes) -> Any:
    return decode(data, msgspec.json.decode)


def _decode_leniently[T](data: bytes, decoder: Callable[[Buffer], T]) -> T:
    masked = bytearray(data)
    if data.startswith(BOM_UTF8):
        masked[:3] = b"   "
    for masks in _MASKS:
        for text, stand_in in masks:
            masked = masked.replace(text, stand_in)
        try:
            value = decoder(masked)
        except msgspec.DecodeError:
            if masks is _MASKS[-1]:
                raise
        else:
            break
    memoryview(masked)[:] = data  # `Raw` fields are views of this buffer
    return value


def _too_deep(data: bytes) -> bool:
    """Linear in the length, and no byte is looked at from Python."""
    if len(data) < _LARGE and _few_brackets(data):
        return False
    depth = 0
    for steps in _brackets(data):
        for at in range(0, len(steps), _STRIDE):
            stride = steps[at : at + _STRIDE]
            opened = stride.count(1)
            may_exceed = depth + opened > MAX_DEPTH
            if may_exceed and depth + max(accumulate(memoryview(stride).cast("b"))) > MAX_DEPTH:
                return True
            depth += 2 * opened - len(stride)
    return False


def _few_brackets(data: bytes) -> bool:
    """`replace` finds a rare byte some twenty times faster than `count` does."""
    rest = data.replace(b"[", b"", MAX_DEPTH + 1).replace(b"{", b"", MAX_DEPTH + 1)
    return len(data) - len(rest) <= MAX_DEPTH


def _brackets(data: bytes) -> Iterator[bytes]:
    """Those outside strings, as steps of +1 and -1, a slice at a time."""
    unfinished = b""  # the quote and the backslash that the last slice left open
    for start in range(0, len(data), _SLICE):
        text = unfinished + data[start : start + _SLICE]
        if rb'\\"' in text or text.endswith(rb"\\"):
            text = text.replace(rb"\\", b"")
        outside = _STRING.sub(b"", text + b"_")  # an open string swallows the marker
        unfinished = b"" if outside.endswith(b"_") else b'"\\' if text.endswith(b"\\") else b'"'
        yield outside.translate(_STEPS, _NOT_BRACKETS)
