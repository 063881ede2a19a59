"""The errors that people are meant to read."""


class StartupError(Exception):
    """A server or a command cannot start. The message gives the cause, then the remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}\n{remedy}".strip())
        self.cause, self.remedy = cause, remedy


class RequestError(ValueError):
    """A request is invalid. The message names the field."""


class TooLongError(RequestError):
    """The prompt, or the prompt and its answer, can never fit."""


class UnavailableError(RuntimeError):
    """The server takes no request now, because it is full or stopping. The same request may succeed later."""


class GenerationError(RuntimeError):
    """A valid request could not be finished."""


class DeadEndError(GenerationError):
    """The request's own settings allow no next token, so the request is at fault."""
