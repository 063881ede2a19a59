"""The log line and the count that each request gets at the door, whether it is served or refused."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from http import HTTPStatus

from triton_ssd.pipeline.request import MAX_LABEL_CHARS
from triton_ssd.pipeline.telemetry.catalog import API_REQUESTS
from triton_ssd.pipeline.telemetry.publisher import log_id, log_line
from triton_ssd.serve.door.causes import CAUSES, CLIENT_LEFT, cause_of, field_of

OTHER_ROUTE = "other"  # A path that is no route is the client's text, and would make the labels unbounded.


@dataclass
class Access:
    """One request. Until it is told otherwise, its client has left without an answer."""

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
        """This counts also within a stream, whose client has been sent a 200 already."""
        self.status, self.error = status, message


class AccessLog:
    """It belongs to the door's event loop."""

    def __init__(self, write: Callable[[int, str], None]) -> None:
        """`write` takes a line's level and its text."""
        self._write = write
        # Each status has a series from the start, so that a query by status finds 0 rather than nothing.
        self._counts = Counter({(OTHER_ROUTE, status): 0 for status in CAUSES})

    def add(self, access: Access) -> None:
        self._counts[access.route, int(access.status)] += 1
        if not (access.is_probe and access.status == HTTPStatus.OK):
            self._write(logging.INFO, _line(access))

    def metrics(self) -> bytes:
        """In Prometheus's text format. Triton cannot keep these counts, since it never sees most refusals."""
        name = API_REQUESTS.name
        lines = [f"# HELP {name} {API_REQUESTS.help}", f"# TYPE {name} {API_REQUESTS.kind}"]
        for (route, status), count in sorted(self._counts.items()):
            lines.append(f'{name}{{route="{route}",status="{status}"}} {count}')
        return "".join(f"{line}\n" for line in lines).encode()


def _line(access: Access) -> str:
    message, failed = access.error or "", access.status >= HTTPStatus.BAD_REQUEST
    fields = {
        "id": log_id(access.request_id[:MAX_LABEL_CHARS]),
        "route": access.route,
        "status": int(access.status),
        "cause": cause_of(access.status, message) if failed else "-",
        "field": field_of(message, access.fields) or "-",
        "client": access.client or "-",
        "total_seconds": f"{time.monotonic() - access.started:.3f}",
    }
    return log_line("access", time.time(), fields)
