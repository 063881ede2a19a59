"""Runs the gateway in a thread, so that it answers while `serve` loads, drains or restarts Triton."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from triton_ssd.deploy.ports import listen
from triton_ssd.deploy.settings import Settings

_EXIT_SECONDS = 1


@contextmanager
def running_gateway(app: FastAPI, settings: Settings) -> Iterator[None]:
    # A balancer of connections, such as a Kubernetes Service, can only move a client that connects again.
    headers = [("connection", "close")] if settings.drain_delay else []
    config = uvicorn.Config(app, headers=headers, log_level="error", timeout_graceful_shutdown=_EXIT_SECONDS)
    server = uvicorn.Server(config)
    with listen(settings, "openai_port") as listener:
        thread = threading.Thread(target=server.run, args=([listener],), name="gateway", daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()
