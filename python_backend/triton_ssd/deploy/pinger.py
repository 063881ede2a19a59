"""Triton's own heartbeat: its answers to a ping."""

import threading
from contextlib import suppress

import httpx

from triton_ssd.deploy.ports import Sockets

_PING_SECONDS = 0.5
_TIMEOUT_SECONDS = 5


class Pinger:
    """Counts Triton's answers. It has a thread, so that a hung Triton holds up no other check."""

    def __init__(self, sockets: Sockets) -> None:
        self.answers = 0
        self._closed = threading.Event()
        threading.Thread(target=self._ping, args=(sockets,), name="pinger", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _ping(self, sockets: Sockets) -> None:
        with sockets.http_client(_TIMEOUT_SECONDS) as http:
            while not self._closed.wait(_PING_SECONDS):
                with suppress(httpx.TransportError):
                    http.get("/v2/health/live")
                    self.answers += 1
