"""What the timing model says: a pure function of the prompt, so that any reply can be checked.

A reply is `~` and then lower-case words drawn from a hash of the prompt. Only its first character
is a `~`, so a prompt that ends in the beginning of its own reply can be recognised, and is given
the remainder.
"""

import hashlib
import re
import string

_OPENER = "~"
_MARKER = re.compile(r"\[out:([0-9]{1,9})\]")
_ALPHABET = ((string.ascii_lowercase + " " * 6) * 8).encode()  # one character for each byte value


def directive(output_tokens: int) -> str:
    """A marker that, anywhere in a prompt, ends the reply by itself after so many tokens."""
    marker = f"[out:{output_tokens}]"
    if not _MARKER.fullmatch(marker):
        raise ValueError(f"a reply cannot be {output_tokens} tokens long")
    return marker


def reply(prompt_text: str, max_tokens: int | None = None) -> str:
    """The reply to a completion prompt, or to a chat whose last user message is this text."""
    length = directed_length(prompt_text)
    limit = length if max_tokens is None else max_tokens
    if limit is None:
        raise ValueError("the prompt has no directive, so the reply needs max_tokens to end")
    return remainder(prompt_text, length, limit)[0]


def directed_length(text: str) -> int | None:
    """What the last directive in the text asks for."""
    lengths = _MARKER.findall(text)
    return int(lengths[-1]) if lengths else None


def remainder(text: str, length: int | None, max_tokens: int) -> tuple[str, bool]:
    """What follows `text` in a reply of `length` tokens in all, and whether that completes it."""
    prompt, opener, tail = text.rpartition(_OPENER)
    said = len(opener + tail)
    if not opener or _words(prompt, said) != opener + tail:
        prompt, said = text, 0
    if length is not None and length <= said + max_tokens:
        return _words(prompt, length)[said:], True
    return _words(prompt, said + max_tokens)[said:], False


def _words(prompt: str, length: int) -> str:
    letters = hashlib.shake_128(prompt.encode()).digest(length).translate(_ALPHABET)
    return (_OPENER + letters.decode())[:length]
