"""What clients may ask of the server, on every port alike."""

from dataclasses import dataclass
from http import HTTPStatus
from typing import Self

from triton_ssd.config.settings import Settings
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
MAX_HEADERS = 256
MAX_DEPTH = 200  # of JSON
MAX_VALUES = 2**18  # in JSON or protobuf. Each costs about 100 bytes once it is parsed, however short it is.
MAX_ELEMENTS = 2**13  # in a tensor
MAX_PARAMETER_BYTES = 2**14  # with the id. Triton copies both for each response.
MAX_CONTROL_BYTES = 2**16  # of a gRPC message that is no inference and loads no model. Parsed, it can grow 100-fold.

_LEAST_CONNECTIONS = 4096
_OWN_FILES = 256  # the process's own, and connections that are being refused
_FREE_BYTES = 2**16  # of each request, so that large ones cannot keep out small ones
_TAGS = {
    HTTPStatus.BAD_REQUEST: INVALID_TAG,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: TOO_LONG_TAG,
    HTTPStatus.SERVICE_UNAVAILABLE: UNAVAILABLE_TAG,
}


def most_elements(input_name: str) -> int:
    return MAX_VALUES if input_name == "input_ids" else MAX_ELEMENTS


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())  # It may quote a lone surrogate.
        self.status = status
        self.path, self.headers = "", dict[str, str]()

    def of(self, path: str, headers: dict[str, str]) -> Self:
        """Makes this the answer to an HTTP request. The path selects the error's format, and the headers go with it."""
        self.path, self.headers = path, headers
        return self

    @property
    def tagged(self) -> str:
        """The message for Triton's ports. An error within a stream has no status there, so a tag names its kind."""
        return f"{self}{_TAGS.get(self.status, '')}"


def invalid(message: str) -> Refusal:
    return Refusal(HTTPStatus.BAD_REQUEST, message)


def unavailable(cause: str) -> Refusal:
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"{cause}; try again later")


def status_of(message: str) -> HTTPStatus:
    """The status for an inference's error. Triton 2.51 makes each a 400 on HTTP, and gives none within a stream."""
    error = from_message(message, InvalidRequestError)
    if isinstance(error, UnavailableError):
        return HTTPStatus.SERVICE_UNAVAILABLE
    return HTTPStatus.BAD_REQUEST if isinstance(error, InvalidRequestError) else HTTPStatus.INTERNAL_SERVER_ERROR


@dataclass(frozen=True)
class Limits:
    connections: int  # on the HTTP ports together, and again on gRPC. Also the gRPC calls, and the calls to Triton.
    send_seconds: float = 30
    request_bytes: int = 2**29  # of all requests that are arriving or running, in the door and again in Triton
    unread_bytes: int = 2**25  # of one client's responses
    all_unread_bytes: int = 2**28

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Also raises the limit on open files, which Triton inherits. The queue must fill before the connections."""
        import resource  # Windows has none, and is told before this that it cannot serve.

        wanted = max(_LEAST_CONNECTIONS, 2 * (settings.max_queue + settings.max_sequences))
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        files = max(soft, min(hard, _OWN_FILES + 3 * wanted))  # for HTTP clients, gRPC clients and calls to Triton
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
        return cls(max(1, min(wanted, (files - _OWN_FILES) // 3)))

    def grpc_options(self) -> dict[str, int]:
        """gRPC refuses surplus connections and long headers by itself, so the log never sees those.

        It also ends a call whose message is too large and does not say why. That is logged as one without a request.
        """
        milliseconds = int(1000 * self.send_seconds)
        return {
            "grpc.so_reuseport": 0,
            "grpc.max_receive_message_length": MAX_BODY_BYTES,  # also once it is decompressed
            "grpc.max_metadata_size": MAX_HEADER_BYTES,
            "grpc.absolute_max_metadata_size": MAX_HEADER_BYTES,
            "grpc.max_allowed_incoming_connections": self.connections,
            "grpc.server.max_pending_requests": self.connections,  # Beyond these, it cancels calls of a burst.
            "grpc.server.max_pending_requests_hard_limit": 2 * self.connections,
            "grpc.server_handshake_timeout_ms": milliseconds,
            "grpc.max_connection_idle_ms": milliseconds,  # without any call. Clients connect again by themselves.
            "grpc.http2.bdp_probe": 0,  # It would let a call send megabytes before anyone has asked for them.
            "grpc.http2.lookahead_bytes": 2**16,
        }

    @property
    def too_slow(self) -> Refusal:
        message = f"the request did not arrive within the limit of {self.send_seconds:g} s"
        return Refusal(HTTPStatus.REQUEST_TIMEOUT, message)


@dataclass
class Budget:
    limit: int  # of the bytes of all requests that are arriving or running
    used: int = 0


class Claim:
    """One request's part of the budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._size = self._charged = 0

    def grow(self, size: int) -> None:
        budget = self._budget
        more = max(0, self._size + size - _FREE_BYTES) - self._charged
        if budget.used + more > budget.limit:
            raise unavailable(f"large requests have reached their limit of {budget.limit} bytes together")
        self._size += size
        self._charged += more
        budget.used += more

    def close(self) -> None:
        self._budget.used -= self._charged
        self._size = self._charged = 0
