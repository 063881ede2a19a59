"""What clients have yet to read. Writing never waits for them, so Triton is left holding nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from triton_ssd.serve.door.limits import Limits, Refusal, unavailable

Item = TypeVar("Item")

_ITEM_BYTES = 256  # what an item costs beside its data


class Backlog:
    """All outboxes. When they hold too much together, the fullest is given up, so a client that keeps up is safe."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.size = 0
        self.outboxes: set[Outbox[Any]] = set()

    def trim(self) -> None:
        while self.size > self.limits.all_unread_bytes:
            fullest = max(self.outboxes, key=lambda outbox: outbox.size)
            fullest.give_up(f"the limit of {self.limits.all_unread_bytes} bytes for all clients")


class Outbox(Generic[Item]):
    def __init__(self, backlog: Backlog) -> None:
        self.size = 0
        self._backlog = backlog
        self._items: asyncio.Queue[tuple[Item, int] | None] = asyncio.Queue()
        self._overflow: asyncio.Future[Refusal] = asyncio.get_running_loop().create_future()

    def put(self, item: Item, size: int) -> None:
        """Does nothing once `relay` is over. One item may be larger than the limit, as a whole answer can be."""
        if self not in self._backlog.outboxes:
            return
        # An empty item may end such an answer before the client has had the time to read it.
        if size and self.size > (limit := self._backlog.limits.unread_bytes):
            self.give_up(f"the limit of {limit} bytes")
            return
        self._items.put_nowait((item, size + _ITEM_BYTES))
        self._count(size + _ITEM_BYTES)
        self._backlog.trim()

    def give_up(self, limit: str) -> None:
        self._close()
        self._overflow.set_result(unavailable(f"the responses that the client has not read are over {limit}"))

    async def relay(
        self, work: Awaitable[None], write: Callable[[Item], Awaitable[None]], *unless: Awaitable[None]
    ) -> None:
        """Write what `work` puts here, and then raise its error if it has one. Any of `unless` breaks this off."""
        self._backlog.outboxes.add(self)
        working = asyncio.ensure_future(work)
        working.add_done_callback(lambda _: self._items.put_nowait(None))
        writing, *others = map(asyncio.ensure_future, (self._write(write), *unless))
        try:
            ends: list[asyncio.Future[Any]] = [writing, self._overflow, *others]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if self._overflow.done():
                raise self._overflow.result()
            if writing.done():
                writing.result()
                working.result()
        finally:
            self._close()
            for task in (working, writing, *others):
                task.cancel()
            await asyncio.gather(working, writing, *others, return_exceptions=True)

    async def _write(self, write: Callable[[Item], Awaitable[None]]) -> None:
        while entry := await self._items.get():
            item, size = entry
            await write(item)
            if self in self._backlog.outboxes:
                self._count(-size)

    def _count(self, size: int) -> None:
        self.size += size
        self._backlog.size += size

    def _close(self) -> None:
        self._backlog.outboxes.discard(self)
        self._count(-self.size)
        while not self._items.empty():
            self._items.get_nowait()
