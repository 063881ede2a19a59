"""How the pipeline reaches the draft and the target, in Triton or in memory."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Generic, Protocol, TypeVar

Call = TypeVar("Call", contravariant=True)
Reply = TypeVar("Reply")

_HAND_OVER_SECONDS = 0.002  # for a thread that is still busy with an earlier call


class Callee(Protocol[Call, Reply]):
    def __call__(self, call: Call, /) -> asyncio.Future[Reply]:
        """Send the call at once, not when the event loop next gets a turn."""


class ThreadCallee(Generic[Call, Reply]):
    """Gives a blocking function a thread of its own, so that draft and target never wait for each other.

    It is no ThreadPoolExecutor, because Python joins those threads at exit, and a call may hang for ever.
    """

    def __init__(self, name: str, function: Callable[[Call], Reply]) -> None:
        self._function = function
        self._calls: SimpleQueue[tuple[Call, asyncio.Future[Reply], Lock] | None] = SimpleQueue()
        Thread(target=self._serve, name=name, daemon=True).start()

    def __call__(self, call: Call, /) -> asyncio.Future[Reply]:
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        taken = Lock()
        taken.acquire()
        self._calls.put((call, reply, taken))
        # The thread needs the GIL to send. Unless we wait here, it gets that only after the rest of the round's work.
        taken.acquire(timeout=_HAND_OVER_SECONDS)
        return reply

    def close(self) -> None:
        """The thread ends after the calls that it has, and nobody waits for that."""
        self._calls.put(None)

    def _serve(self) -> None:
        for call, reply, taken in iter(self._calls.get, None):
            taken.release()
            try:
                settle = partial(reply.set_result, self._function(call))
            except Exception as error:
                settle = partial(reply.set_exception, error)
            with suppress(RuntimeError):  # The loop has closed.
                reply.get_loop().call_soon_threadsafe(_unless_cancelled, reply, settle)


def _unless_cancelled(reply: asyncio.Future[Reply], settle: Callable[[], None]) -> None:
    if not reply.cancelled():
        settle()
