"""Our end of a callee: it times each call, gives up on a slow one, and finds out when a failed callee is back."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from triton_ssd.pipeline.callee import Call, Callee
from triton_ssd.pipeline.timeline import Span
from triton_ssd.pipeline.timing import Stopwatch
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import DraftReply, KvUsage, Update, VerifyReply

logger = logging.getLogger(__name__)

Reply = TypeVar("Reply", VerifyReply, DraftReply)

FIRST_BACKOFF_SECONDS = 0.1
LAST_BACKOFF_SECONDS = 10.0

# A sequence of no client's. A callee that fails on it is broken, and has not merely tripped over one request.
PROBE = Update("probe", round=0, length=1, tail=(0,), sampling=Sampling(), max_length=2)


@dataclass
class CalleeState:
    down: str = ""  # why, or empty while it is up
    kv: KvUsage = field(default_factory=KvUsage)
    busy: Stopwatch = field(default_factory=Stopwatch)  # with a call in flight
    pass_seconds: float = 0.0  # the part of that in the model itself
    latest_seconds: float = 0.0  # of the latest call that was answered


class Caller(Generic[Call, Reply]):
    """At most one call is unanswered: one that timed out keeps its thread, and the callee is down till it returns."""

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
        return self._reply(self._latest, sent=self._latest.get_loop().time())

    def mark_down(self, error: Exception, consequence: str, probe: Callable[[], Awaitable[None]]) -> None:
        """From now on only `probe` may send, until it gets through without raising."""
        self.state.down = describe(error)
        logger.warning("the %s is down, so %s: %s", self._name, consequence, self.state.down)
        self._recovery = asyncio.create_task(self._recover(probe))

    async def _reply(self, pending: asyncio.Future[Reply], sent: float) -> Reply:
        await asyncio.wait([pending], timeout=self._timeout)
        self.state.busy.stop()
        if not pending.done():
            raise TimeoutError(f"no answer within {self._timeout:g} s")
        reply = pending.result()
        self.state.kv, self.state.latest_seconds = reply.kv, pending.get_loop().time() - sent
        self.state.pass_seconds += reply.pass_seconds
        return reply

    async def _recover(self, probe: Callable[[], Awaitable[None]]) -> None:
        clock = asyncio.get_running_loop().time
        if clock() - self._back_since > self._timeout + LAST_BACKOFF_SECONDS:  # or else it never really was back
            self._backoff = FIRST_BACKOFF_SECONDS
        while self.state.down:
            with suppress(Exception):
                await (self._latest or asyncio.sleep(0))
            await asyncio.sleep(self._backoff)
            self._backoff = min(2 * self._backoff, LAST_BACKOFF_SECONDS)
            with suppress(Exception):
                await probe()
                self.state.down = ""
        self._back_since = clock()
        logger.warning("the %s is back", self._name)


def _close(spans: Sequence[Span], answered: asyncio.Future[Reply]) -> None:
    pass_seconds = 0.0 if answered.cancelled() or answered.exception() else answered.result().pass_seconds
    for span in spans:
        span.close(pass_seconds)


def describe(error: Exception) -> str:
    """Never empty."""
    return str(error) or type(error).__name__
