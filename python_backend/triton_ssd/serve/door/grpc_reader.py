"""Reads the messages of gRPC calls, within a bound on those that are half sent.

gRPC shows nothing of a message until it is whole, so a stream that rests looks like one that holds megabytes. Only the
process's memory tells them apart. While that has grown too far, the newest calls that wait for a message are refused.
"""

import asyncio
import ctypes
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import Any

import grpc
import psutil

from triton_ssd.serve.door.limits import MAX_BODY_BYTES, Limits, unavailable

Read = Callable[[float | None], Awaitable[bytes | None]]  # the next message within so many seconds, or None at the end

_MAX_UNKEYED = 16  # A health check sends its few bytes at once, so if more than these wait, the oldest is dropped.
_WATCH_SECONDS = 0.05


class MessageReader:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._process = limits, psutil.Process()
        self._always_allowed = limits.request_bytes // MAX_BODY_BYTES
        self._max_growth = 2 * limits.request_bytes + limits.all_unread_bytes
        self.reset_baseline()
        self._numbers = count()
        # The reads that wait, by their calls' numbers.
        self._keyed: dict[int, asyncio.Timeout] = {}
        self._unkeyed: dict[int, asyncio.Timeout] = {}
        self._watch: asyncio.Task[None] | None = None

    def reset_baseline(self) -> None:
        """Growth counts from the least memory since this call, so that what loading took is not blamed on messages."""
        self._baseline = self._process.memory_info().rss

    def for_call(self, context: Any, keyed: bool) -> Read:
        return partial(self._read, context, next(self._numbers), self._keyed if keyed else self._unkeyed)

    async def _read(
        self, context: Any, number: int, waiting: dict[int, asyncio.Timeout], seconds: float | None
    ) -> bytes | None:
        try:
            async with asyncio.timeout(seconds) as waiting[number]:
                self._keep_within_bounds()
                data = await context.read()
        except TimeoutError:
            crowded = unavailable("the calls that have yet to send their messages have reached their limit")
            raise self._limits.too_slow if number in waiting else crowded from None
        finally:
            waiting.pop(number, None)
        return None if data is grpc.aio.EOF else data

    def _keep_within_bounds(self) -> None:
        if len(self._unkeyed) > _MAX_UNKEYED:
            _expire(self._unkeyed.pop(min(self._unkeyed)))
        if len(self._keyed) > self._always_allowed and (not self._watch or self._watch.done()):
            self._watch = asyncio.create_task(self._watch_memory())

    async def _watch_memory(self) -> None:
        while (beyond := len(self._keyed) - self._always_allowed) > 0:
            if self._is_full():
                ctypes.CDLL(None).malloc_trim(0)  # Memory that is free but not yet returned must not count.
            if self._is_full():
                newest_first = sorted(self._keyed, reverse=True)
                for number in newest_first[: 1 + beyond // 4]:
                    _expire(self._keyed.pop(number))
            await asyncio.sleep(_WATCH_SECONDS)

    def _is_full(self) -> bool:
        """Memory that the process has given back for other reasons is not room for more messages."""
        memory = self._process.memory_info().rss
        self._baseline = min(self._baseline, memory)
        return memory > self._baseline + self._max_growth


def _expire(read: asyncio.Timeout) -> None:
    if not read.expired():
        read.reschedule(0)
