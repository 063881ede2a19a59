"""What clients may ask of the server, on every port alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Self

from triton_ssd.deploy.settings import Settings
from triton_ssd_client.errors import (
    INVALID_TAG,
    TOO_LONG_TAG,
    UNAVAILABLE_TAG,
    InvalidRequestError,
    UnavailableError,
    from_message,
)

MAX_BODY_BYTES = 2**23  # room for the longest prompt, with every character escaped
MAX_HEADER_BYTES = 2**16
MAX_DEPTH = 200  # of JSON
MAX_VALUES = 2**18  # in JSON. Each costs about 100 bytes once it is parsed, however short it is.
MAX_ELEMENTS = 2**13  # in a tensor
MAX_PARAMETER_BYTES = 2**14  # with the id. Triton copies both for each response.

_LEAST_CONNECTIONS = 4096
_OWN_FILES = 256  # the process's own, and connections that are being refused
_FREE_BYTES = 2**16  # of each request, so that large ones cannot keep out small ones
_TAGS = {
    HTTPStatus.BAD_REQUEST: INVALID_TAG,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: TOO_LONG_TAG,
    HTTPStatus.SERVICE_UNAVAILABLE: UNAVAILABLE_TAG,
}


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())  # It may quote a lone surrogate.
        self.status = status

    @property
    def tagged(self) -> str:
        """On Triton's ports, where an error within a stream has no status."""
        return f"{self}{_TAGS.get(self.status, '')}"


def invalid(message: str) -> Refusal:
    return Refusal(HTTPStatus.BAD_REQUEST, message)


def unavailable(cause: str) -> Refusal:
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"{cause}; try again later")


def status_of(message: str) -> HTTPStatus:
    """For an error of an inference. Triton 2.51 makes each a 400 on HTTP, and gives it no code within a stream."""
    error = from_message(message, InvalidRequestError)
    if isinstance(error, UnavailableError):
        return HTTPStatus.SERVICE_UNAVAILABLE
    return HTTPStatus.BAD_REQUEST if isinstance(error, InvalidRequestError) else HTTPStatus.INTERNAL_SERVER_ERROR


@dataclass(frozen=True)
class Limits:
    connections: int  # on the HTTP ports together, and again on gRPC. Also the gRPC calls, and the calls to Triton.
    send_seconds: float = 30
    request_bytes: int = 2**28  # of all requests that are arriving or running
    unread_bytes: int = 2**25  # of one client's responses
    all_unread_bytes: int = 2**28

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Raises the limit on open files, which Triton inherits. A full queue is to be met before the connections."""
        import resource  # Windows has none, and is told before this that it cannot serve.

        wanted = max(_LEAST_CONNECTIONS, 2 * (settings.max_queue + settings.max_sequences))
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        files = max(soft, min(hard, _OWN_FILES + 3 * wanted))  # for HTTP clients, gRPC clients and calls to Triton
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
        return cls(max(1, min(wanted, (files - _OWN_FILES) // 3)))

    @property
    def too_slow(self) -> Refusal:
        message = f"the request did not arrive within the limit of {self.send_seconds:g} s"
        return Refusal(HTTPStatus.REQUEST_TIMEOUT, message)


class Budget:
    """The bytes of all requests that are arriving or running."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0

    @contextmanager
    def holding(self, size: int, before: int = 0) -> Iterator[None]:
        """`size` more bytes of a request that already holds `before`."""
        counted = max(0, min(size, before + size - _FREE_BYTES))
        if self._used + counted > self._limit:
            raise unavailable(f"large requests have reached their limit of {self._limit} bytes together")
        self._used += counted
        try:
            yield
        finally:
            self._used -= counted
