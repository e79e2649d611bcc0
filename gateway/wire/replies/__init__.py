"""What a reply says about itself: whether output has begun, whether it is whole, and its usage.

Each API has one file, which alone decides whether one of its replies ended properly.
"""

from gateway.wire.endpoints import Api
from gateway.wire.replies.chat import ChatTranscript
from gateway.wire.replies.messages import MessagesTranscript
from gateway.wire.replies.other import OtherTranscript
from gateway.wire.replies.responses import ResponsesTranscript
from gateway.wire.replies.transcript import Transcript

__all__ = ["Transcript", "transcript_for"]


def transcript_for(
    api: Api,
    choices: int,
    *,
    keep_text: bool = False,
    hide_usage: bool = False,
    strict: bool = False,
) -> Transcript:
    match api:
        case Api.CHAT | Api.COMPLETIONS:
            return ChatTranscript(
                choices, keep_text=keep_text, hide_usage=hide_usage, strict=strict
            )
        case Api.MESSAGES:
            return MessagesTranscript()
        case Api.RESPONSES:
            return ResponsesTranscript()
        case Api.POOLING | Api.OPAQUE:
            return OtherTranscript()
