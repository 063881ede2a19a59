"""The log line and the count that each request gets at the door, whether it is served or refused.

An error's message may quote the client's text, so no part of it is ever logged. It only selects one of `CAUSES`.
"""

import re
import time
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from http import HTTPStatus

from triton_ssd.api.tensors import ALL_INPUTS
from triton_ssd.pipeline.request import MAX_LABEL_CHARS
from triton_ssd.pipeline.telemetry.catalog import API_REQUESTS
from triton_ssd.pipeline.telemetry.publisher import log_id, log_line

OTHER_ROUTE = "other"  # A path that is no route is the client's text, and would make the labels unbounded.
CLIENT_LEFT = 499  # nginx's status for it

# By status: each cause, with a pattern for its messages. The first that matches counts, and the last always matches.
CAUSES = {
    400: {"too_long": r"\[too long\]|context length is exceeded", "bad_http": "not valid HTTP", "invalid": ""},
    401: {"wrong_key": ""},
    403: {"origin": "^origin", "wrong_key": "expecting header", "forbidden": ""},
    404: {"unknown_model": "unknown model|^the model ", "unknown_route": ""},
    405: {"wrong_method": ""},
    408: {"sent_too_slowly": ""},
    413: {"too_large": ""},
    415: {"unknown_encoding": ""},
    431: {"headers_too_large": ""},
    CLIENT_LEFT: {"client_left": ""},
    500: {"deadline": "--request-timeout", "target_failed": "the target (is down|failed|lost)", "error": ""},
    501: {"unknown_route": ""},
    503: {
        "queue_full": "the queue is full",
        "target_failed": "the target is down",
        "stopping": "is (stopping|restarting|draining|leaving)",
        "server_failed": "(has|is) failed|Triton broke|Stub process",
        "loading": "is (loading|not ready)",
        "read_too_slowly": "has not read",
        "overloaded": "limit",
        "unavailable": "",
    },
}
_FIELD = re.compile(r"(?:in ensemble '[^']*', )?(\w+)[.:]")  # A refusal starts with the field's name.
_READ_CHARS = 2000


@dataclass
class Access:
    """One request. Unless it is `answered` or has `failed`, its client counts as having left."""

    route: str
    client: str
    request_id: str = ""
    is_probe: bool = False  # A health check or a scrape gets a line only if it fails.
    fields: Container[str] = ()  # the names that its API knows
    status: int = CLIENT_LEFT  # On gRPC, it is what HTTP would say.
    error: str | None = None
    started: float = field(default_factory=time.monotonic)

    def answered(self, status: int) -> None:
        if self.error is None:
            self.status = status

    def failed(self, status: int, message: str) -> None:
        """An error within a stream sets the status too, although the client has been sent a 200."""
        self.status, self.error = status, message


class AccessLog:
    """It belongs to the door's event loop."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        # Each status has a series from the start, so that a query by status finds 0 rather than nothing.
        self._counts = Counter({(OTHER_ROUTE, status): 0 for status in CAUSES})

    def add(self, access: Access) -> None:
        self._counts[access.route, int(access.status)] += 1
        if not (access.is_probe and access.status == HTTPStatus.OK):
            self._write(_line(access))

    def metrics(self) -> bytes:
        """In Prometheus's text format. Triton cannot keep these counts, since it never sees most refusals."""
        name = API_REQUESTS.name
        lines = [f"# HELP {name} {API_REQUESTS.help}", f"# TYPE {name} {API_REQUESTS.kind}"]
        for (route, status), count in sorted(self._counts.items()):
            lines.append(f'{name}{{route="{route}",status="{status}"}} {count}')
        return "".join(f"{line}\n" for line in lines).encode()


def cause_of(status: int, message: str) -> str:
    causes = CAUSES.get(status, {"error": ""})
    return next(cause for cause, pattern in causes.items() if re.search(pattern, message[:_READ_CHARS]))


def field_of(message: str, fields: Container[str]) -> str:
    """Empty unless it is an input or one of `fields`, since the name of an unknown field is the client's text too."""
    match = _FIELD.match(message)
    return match[1] if match and (match[1] in ALL_INPUTS or match[1] in fields) else ""


def _line(access: Access) -> str:
    message = access.error or ""
    fields = {
        "id": log_id(access.request_id[:MAX_LABEL_CHARS]),
        "route": access.route,
        "status": int(access.status),
        "cause": cause_of(access.status, message) if access.status >= HTTPStatus.BAD_REQUEST else "-",
        "field": field_of(message, access.fields) or "-",
        "client": access.client or "-",
        "total_seconds": f"{time.monotonic() - access.started:.3f}",
    }
    return log_line("access", time.time(), fields)
