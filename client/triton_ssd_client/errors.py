"""What a call can raise. The kinds are the same over gRPC and HTTP."""

import re

# A refusal starts with the input's name. An ensemble puts its own before that.
_FIELD = re.compile(r"(?:in ensemble '[^']*', )?(\w+)(?:\.\S*)?: ")


class ClientError(Exception):
    """The base of the others."""


class InvalidRequestError(ClientError):
    """The request is wrong, and would be refused again."""

    @property
    def field(self) -> str | None:
        """The input at fault, or `chat_template` if the target has none. None if Triton itself refused."""
        match = _FIELD.match(str(self))
        return match[1] if match else None


class UnavailableError(ClientError):
    """No server answered in time, or it is full or stopping. The same request may succeed later."""


class ServerError(ClientError):
    """The server took the request and could not finish it."""
