"""The allow-list of paths. Nothing else reaches a replica, so its control paths are safe."""

from enum import Enum


class Api(Enum):
    """The shape of an endpoint's requests, streams and errors."""

    CHAT = "chat"
    COMPLETIONS = "completions"
    RESPONSES = "responses"
    MESSAGES = "messages"
    POOLING = "pooling"
    """JSON in, JSON out, and no tokens generated."""
    OPAQUE = "opaque"
    """Any content type, both ways."""


ENDPOINTS = {
    "/v1/chat/completions": Api.CHAT,
    "/v1/completions": Api.COMPLETIONS,
    "/v1/responses": Api.RESPONSES,
    "/v1/messages": Api.MESSAGES,
    "/v1/messages/count_tokens": Api.POOLING,
    "/v1/embeddings": Api.POOLING,
    "/v1/rerank": Api.POOLING,
    "/v1/score": Api.POOLING,
    "/v1/audio/transcriptions": Api.OPAQUE,
    "/v1/audio/translations": Api.OPAQUE,
    "/v1/audio/speech": Api.OPAQUE,
}
