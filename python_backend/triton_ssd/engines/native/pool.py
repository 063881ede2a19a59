"""Which slots of the KV store are free, and which hold pages that sequences can share. The model owns the memory."""

import heapq
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.planning.capacity import StoreSizes
from triton_ssd.errors import GenerationError
from triton_ssd.speculation.messages import KvUsage
from triton_ssd.speculation.paths import Tokens

PAGE_TOKENS = 16

Slots = NDArray[np.int32]


@dataclass(eq=False, slots=True)
class Page:
    """The KV of PAGE_TOKENS committed tokens. It is found by the very tokens and the page before, not by a hash."""

    key: tuple["Page | str", Tokens]  # A sequence's first page follows its salt.
    slots: list[int]  # They need not be adjacent.
    users: int = 0


class FreeList:
    """Hands out the lowest free numbers, so a sequence's KV is mostly in order, and little memory is touched."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._untouched = 0  # Numbers from here on have never been taken.
        self._returned: list[int] = []  # a heap

    def __len__(self) -> int:
        return self._size - self._untouched + len(self._returned)

    def take(self, count: int) -> list[int]:
        numbers = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        start, self._untouched = self._untouched, self._untouched + count - len(numbers)
        return [*numbers, *range(start, self._untouched)]

    def give_back(self, numbers: list[int]) -> None:
        for number in numbers:
            heapq.heappush(self._returned, number)


class SlotPool:
    """Every slot is free, in a page that nobody uses (reusable), or in use."""

    def __init__(self, slots: int) -> None:
        self.total, self.sizes = slots, StoreSizes(slots)
        # Only a `SnapshotPool` fills these two.
        self.places = np.empty(0, np.int32)  # for each slot: where its recent values are
        self.copies: list[tuple[int, int]] = []  # from one state to another, in order, before the next pass
        self._empty = FreeList(slots)
        self._pages: dict[tuple[Page | str, Tokens], Page] = {}
        self._reusable: OrderedDict[Page, None] = OrderedDict()  # the longest unused first

    @property
    def free(self) -> int:
        """This counts the reusable slots, which are given up on demand."""
        return len(self._empty) + len(self._reusable) * PAGE_TOKENS

    def usage(self) -> KvUsage:
        return KvUsage(self.total, self.total - self.free, self.free - len(self._empty), PAGE_TOKENS)

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise GenerationError("the KV store is full")
        while count > len(self._empty):
            self._evict(next(iter(self._reusable)))
        return self._empty.take(count)

    def give_back(self, slots: list[int]) -> None:
        self._empty.give_back(slots)

    def take_copies(self) -> list[tuple[int, int]]:
        copies, self.copies = self.copies, []
        return copies

    def find(self, before: Page | str, tokens: Tokens) -> list[Page]:
        pages: list[Page] = []
        for start in range(0, len(tokens), PAGE_TOKENS):
            if not (page := self._pages.get((before, tokens[start : start + PAGE_TOKENS]))):
                break
            pages.append(page)
            before = page
        return pages

    def acquire(self, before: Page | str, tokens: Tokens) -> Page | None:
        """The page with these tokens, if there is one. The caller uses it until `release`."""
        if page := self._pages.get((before, tokens)):
            page.users += 1
            self._reusable.pop(page, None)
        return page

    def add(self, before: Page | str, tokens: Tokens, slots: list[int]) -> Page:
        """Make a page of slots that the caller has filled, and goes on using."""
        page = self._pages[before, tokens] = Page((before, tokens), slots, users=1)
        return page

    def release(self, pages: list[Page]) -> None:
        for page in reversed(pages):  # A page is then evicted only after those that follow it.
            page.users -= 1
            if not page.users:
                self._reusable[page] = None

    def _evict(self, page: Page) -> None:
        del self._reusable[page], self._pages[page.key]
        self._empty.give_back(page.slots)
