"""The calls to the draft and the target, in Triton or in memory: their threads, their times and their failures."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, Generic, TypeVar

from triton_ssd.pipeline.telemetry.timeline import Span, now
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import DraftReply, KvUsage, Update, VerifyReply

logger = logging.getLogger(__name__)

Call = TypeVar("Call")
Answer = TypeVar("Answer")
Reply = TypeVar("Reply", VerifyReply, DraftReply)
Callee = Callable[[Call], asyncio.Future[Answer]]  # It sends the call at once, not on the event loop's next turn.

FIRST_BACKOFF_SECONDS = 0.1
LAST_BACKOFF_SECONDS = 10.0
_HAND_OVER_SECONDS = 0.002  # the longest wait for a callee's thread, which may still be busy with an earlier call

# A harmless sequence. If a callee fails on it, the callee is broken, and no request is to blame.
PROBE = Update("probe", round=0, length=1, tail=(0,), sampling=Sampling(), max_length=2)


class CallThread:
    """Runs blocking functions for an event loop, in order.

    It is no ThreadPoolExecutor, whose futures cost several times as much. Python also joins those threads at exit, and
    a call may hang for ever.
    """

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        Thread(target=self._serve, name=name, daemon=True).start()

    def run(self, function: Callable[[], Answer]) -> asyncio.Future[Answer]:
        reply: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._calls.put((function, reply))
        return reply

    def close(self) -> None:
        """The thread ends after the calls that it has, and nobody waits for that."""
        self._calls.put(None)

    def _serve(self) -> None:
        for function, reply in iter(self._calls.get, None):
            try:
                deliver = partial(reply.set_result, function())
            except Exception as error:
                deliver = partial(reply.set_exception, error)
            with suppress(RuntimeError):  # The loop has closed.
                reply.get_loop().call_soon_threadsafe(_unless_cancelled, reply, deliver)
            del function, reply, deliver  # An idle thread must not keep a request's objects.


class ThreadCallee(CallThread, Generic[Call, Answer]):
    """Gives a blocking function a thread of its own, so that draft and target never wait for each other."""

    def __init__(self, name: str, function: Callable[[Call], Answer]) -> None:
        super().__init__(name)
        self._function = function

    def __call__(self, call: Call, /) -> asyncio.Future[Answer]:
        taken = Lock()
        taken.acquire()

        def send() -> Answer:
            taken.release()
            return self._function(call)

        reply = self.run(send)
        # The thread needs the GIL to send. Unless we wait here, it gets that only after the rest of the round's work.
        taken.acquire(timeout=_HAND_OVER_SECONDS)
        return reply


def _unless_cancelled(reply: asyncio.Future[Answer], deliver: Callable[[], None]) -> None:
    if not reply.cancelled():
        deliver()


class Stopwatch:
    def __init__(self) -> None:
        self._total = 0.0
        self._started: float | None = None

    @property
    def seconds(self) -> float:
        return self._total + (0.0 if self._started is None else now() - self._started)

    def start(self) -> None:
        self._started = now()

    def stop(self, *_: object) -> None:
        self._total, self._started = self.seconds, None

    __enter__ = start
    __exit__ = stop


@dataclass
class CalleeState:
    down: str = ""  # why, or empty while it is up
    kv: KvUsage = field(default_factory=KvUsage)
    busy: Stopwatch = field(default_factory=Stopwatch)  # It runs while a call is in flight.
    pass_seconds: float = 0.0  # the time of all answered calls in the model's passes
    overhead_seconds: float = 0.0  # their time outside those
    latest_seconds: float = 0.0  # the time of the latest answered call


class Caller(Generic[Call, Reply]):
    """Sends a callee one call at a time. One that times out keeps its thread, and the callee down, until it ends."""

    def __init__(self, name: str, callee: Callee[Call, Reply], timeout: float) -> None:
        self.state = CalleeState()
        self._name, self._timeout = name, timeout
        self._callee: Callee[Call, Reply] = callee
        self._latest: asyncio.Future[Reply] | None = None
        self._recovery: asyncio.Task[None] | None = None  # The event loop alone would not keep the task alive.
        self._backoff = FIRST_BACKOFF_SECONDS
        self._back_since = -math.inf

    @property
    def unanswered(self) -> bool:
        return self._latest is not None and not self._latest.done()

    def send(self, call: Call, spans: Sequence[Span] = ()) -> Awaitable[Reply]:
        """Send the call now. Awaiting it raises what the callee raised, or TimeoutError."""
        self.state.busy.start()
        self._latest = self._callee(call)
        if spans:
            self._latest.add_done_callback(partial(_close, spans))
        return self._reply(self._latest, sent=now())

    def mark_down(self, error: Exception, consequence: str, probe: Callable[[], Awaitable[None]]) -> None:
        """From now on only `probe` may send. It is tried with backoff, until it gets through without raising."""
        self.state.down = describe(error)
        logger.warning("the %s is down, so %s: %s", self._name, consequence, self.state.down)
        self._recovery = asyncio.create_task(self._recover(probe))

    async def _reply(self, pending: asyncio.Future[Reply], sent: float) -> Reply:
        await asyncio.wait([pending], timeout=self._timeout)
        self.state.busy.stop()
        if not pending.done():
            raise TimeoutError(f"no answer within {self._timeout:g} s")
        reply = pending.result()
        self.state.kv, self.state.latest_seconds = reply.kv, now() - sent
        self.state.pass_seconds += reply.pass_seconds
        self.state.overhead_seconds += self.state.latest_seconds - reply.pass_seconds
        return reply

    async def _recover(self, probe: Callable[[], Awaitable[None]]) -> None:
        if now() - self._back_since > self._timeout + LAST_BACKOFF_SECONDS:  # A quick relapse keeps its backoff.
            self._backoff = FIRST_BACKOFF_SECONDS
        while self.state.down:
            if self._latest:
                with suppress(Exception):
                    await self._latest
            await asyncio.sleep(self._backoff)
            self._backoff = min(2 * self._backoff, LAST_BACKOFF_SECONDS)
            with suppress(Exception):
                await probe()
                self.state.down = ""
        self._back_since = now()
        logger.warning("the %s is back", self._name)


def _close(spans: Sequence[Span], answered: asyncio.Future[Reply]) -> None:
    pass_seconds = 0.0 if answered.cancelled() or answered.exception() else answered.result().pass_seconds
    for close in spans:
        close(pass_seconds)


def describe(error: Exception) -> str:
    """A text for the error that is never empty, since an empty `down` means up."""
    return str(error) or type(error).__name__
