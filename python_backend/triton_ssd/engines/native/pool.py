"""Which slots of the KV store are free, and which hold pages that sequences can share. The model owns the memory."""

import heapq
from collections import OrderedDict
from dataclasses import dataclass

from triton_ssd.errors import GenerationError
from triton_ssd.speculation.messages import KvUsage, Tokens

PAGE_TOKENS = 16


@dataclass(eq=False, slots=True)
class Page:
    """The KV of PAGE_TOKENS committed tokens. It is found by the very tokens and the page before, not by a hash."""

    key: tuple["Page | str", Tokens]  # A sequence's first page follows its salt.
    slots: list[int]  # need not be adjacent
    users: int = 0


class SlotPool:
    """Every slot is free, in a page that nobody uses (reusable), or in use."""

    def __init__(self, slots: int) -> None:
        self.total = slots
        self._untouched = 0  # Slots from here on have never been taken.
        self._returned: list[int] = []  # a heap
        self._pages: dict[tuple[Page | str, Tokens], Page] = {}
        self._reusable: OrderedDict[Page, None] = OrderedDict()  # the longest unused first

    @property
    def free(self) -> int:
        """With the reusable slots, which are given up on demand."""
        return self._empty + len(self._reusable) * PAGE_TOKENS

    def usage(self) -> KvUsage:
        return KvUsage(self.total, self.total - self.free, self.free - self._empty, PAGE_TOKENS)

    def take(self, count: int) -> list[int]:
        """The lowest empty slots, which keeps a sequence's KV mostly in order."""
        if count > self.free:
            raise GenerationError("the KV store is full")
        while count > self._empty:
            page, _ = self._reusable.popitem(last=False)
            self.give_back(self._pages.pop(page.key).slots)
        slots = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        start, self._untouched = self._untouched, self._untouched + count - len(slots)
        return [*slots, *range(start, self._untouched)]

    def give_back(self, slots: list[int]) -> None:
        for slot in slots:
            heapq.heappush(self._returned, slot)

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
        for page in reversed(pages):  # so that a page is given up only after those that follow it
            page.users -= 1
            if not page.users:
                self._reusable[page] = None

    @property
    def _empty(self) -> int:
        return self.total - self._untouched + len(self._returned)
