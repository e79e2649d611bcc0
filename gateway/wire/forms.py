"""One short field of a multipart form. The files in it are skipped, and never copied."""

from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value

MAX_PARTS = 1024
MAX_PART = 2048  # bytes of a part that can be a short field, its headers included
MAX_PARSED = 16  # parts whose headers mention the field's name


def field(form: bytes, content_type: str, name: str) -> str | None:
    envelope = Message()
    envelope["Content-Type"] = content_type
    if not (boundary := envelope.get_boundary()) or not boundary.isascii():
        return None
    delimiter = f"\n--{boundary}".encode()
    end, parsed = form.find(delimiter[1:]) - 1, 0
    for _ in range(MAX_PARTS):
        start = end + len(delimiter)
        if (end := form.find(delimiter, start)) < 0 or parsed == MAX_PARSED:
            break
        if end - start <= MAX_PART and name.encode() in (text := form[start:end]):
            part, parsed = BytesHeaderParser().parsebytes(text.partition(b"\n")[2]), parsed + 1
            called = collapse_rfc2231_value(part.get_param("name", "", "content-disposition"))
            if called == name and isinstance(value := part.get_payload(decode=True), bytes):
                return value.removesuffix(b"\r").decode(errors="replace")
    return None
