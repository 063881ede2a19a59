"""How the pipeline reaches the draft and the target, in Triton or in memory."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, Protocol, TypeVar

Call = TypeVar("Call", contravariant=True)
Reply = TypeVar("Reply")


class Callee(Protocol[Call, Reply]):
    def __call__(self, call: Call, /) -> asyncio.Future[Reply]:
        """Send the call at once, not when the event loop next gets a turn."""


class ThreadCallee(Generic[Call, Reply]):
    """Gives a blocking function a thread of its own, so that draft and target never wait for each other."""

    def __init__(self, name: str, function: Callable[[Call], Reply]) -> None:
        self._function = function
        self._thread = ThreadPoolExecutor(1, name)

    def __call__(self, call: Call, /) -> asyncio.Future[Reply]:
        return asyncio.get_running_loop().run_in_executor(self._thread, self._function, call)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
