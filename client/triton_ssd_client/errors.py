"""What a call can raise. The kinds are the same over gRPC and HTTP."""

import re

# An error within a stream has no code, so the server ends its message with one of these. gRPC can be asked for codes
# with the header `triton_grpc_error`, but that crashes a Triton 2.51 that has no front door.
INVALID_TAG, UNAVAILABLE_TAG = " [invalid request]", " [unavailable]"
TOO_LONG_TAG = f" [too long]{INVALID_TAG}"

_ENSEMBLE = re.compile(r"^in ensemble '[^']*', ")
_TRITON_UNAVAILABLE = re.compile(r"Server (not ready|exiting|is stopping)|Request for unknown model|Stub process ")
_FIELD = re.compile(r"(\w+)(\.\S*)?: ")  # A refusal starts with the input's name.


class ClientError(Exception):
    """The base of the others."""


class InvalidRequestError(ClientError):
    """The request is wrong, and would be refused again."""

    @property
    def field(self) -> str | None:
        """The input at fault, or `chat_template` if the target has none. None if it is the whole request."""
        match = _FIELD.match(str(self))
        return match[1] if match else None


class TooLongError(InvalidRequestError):
    """The prompt is too long for the context, or the request can never fit in the KV memory."""


class UnavailableError(ClientError):
    """No server answered in time, or it is full or stopping. The same request may succeed later."""


class ServerError(ClientError):
    """The server took the request and could not finish it."""


_KINDS = {TOO_LONG_TAG: TooLongError, INVALID_TAG: InvalidRequestError, UNAVAILABLE_TAG: UnavailableError}


def from_message(message: str, otherwise: type[ClientError] = ServerError) -> ClientError:
    """`otherwise` is what the status says. For a model's error it says nothing: Triton 2.51 makes each a 400."""
    message, from_model = _ENSEMBLE.subn("", message)
    for tag, kind in _KINDS.items():
        if message.endswith(tag):
            return kind(message.removesuffix(tag))
    if _TRITON_UNAVAILABLE.match(message):
        return UnavailableError(message)
    return ServerError(message) if from_model else otherwise(message)
