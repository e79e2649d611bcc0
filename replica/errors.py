"""The two ways in which the replica says no."""


class RequestError(Exception):
    """A request cannot be served. The message is meant for its client."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


class StartupError(Exception):
    """The replica cannot start as asked. The message is meant for its operator."""
