"""Triton's own heartbeat: its answers to a ping."""

import threading
from contextlib import suppress

import httpx

_PING_SECONDS = 0.5


class Pinger:
    """Counts Triton's answers. It has a thread, so that a hung Triton holds up no other check."""

    def __init__(self, url: str) -> None:
        self.answers = 0
        self._closed = threading.Event()
        threading.Thread(target=self._ping, args=(f"{url}/v2/health/live",), name="pinger", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _ping(self, url: str) -> None:
        # Triton's exit would wait for a connection that is kept open.
        with httpx.Client(trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)) as http:
            while not self._closed.wait(_PING_SECONDS):
                with suppress(httpx.TransportError):
                    http.get(url)
                    self.answers += 1
