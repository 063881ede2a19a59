"""Sends the orchestrator's responses. Each is a blocking call to Triton, so a thread takes them off the round."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import triton_python_backend_utils as pb_utils

from triton_ssd.backend.responses import error_response, send

Result = TypeVar("Result")


class Responder:
    """Triton keeps what a client has yet to read, so no call here waits for a client."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "responder")

    async def send(self, sender: Any, tensor: Any, last: bool) -> None:
        await self._on_thread(lambda: send(sender, pb_utils.InferenceResponse([tensor]), last))

    async def fail(self, sender: Any, error: Exception) -> None:
        await self._on_thread(lambda: send(sender, error_response(error), last=True))

    async def is_cancelled(self, sender: Any) -> bool:
        """Only before the last response, with which Triton frees what this reads."""
        return bool(await self._on_thread(sender.is_cancelled))

    async def flush(self) -> None:
        await self._on_thread(lambda: None)

    def close(self) -> None:
        self._thread.shutdown()

    def _on_thread(self, function: Callable[[], Result]) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function)
