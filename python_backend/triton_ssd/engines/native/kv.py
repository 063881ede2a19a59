"""The paged KV store's bookkeeping: which slot holds which token. The model owns the memory itself."""

import heapq

import numpy as np
from numpy.typing import NDArray

from triton_ssd.errors import GenerationError
from triton_ssd.speculation.messages import Tokens

PAGE_SLOTS = 16


class PagePool:
    """Hands out the lowest free page, so that resident memory follows the most that was ever in use."""

    def __init__(self, slots: int) -> None:
        self.total = -(-slots // PAGE_SLOTS)
        self._free = list(range(self.total))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        if not self._free:
            raise GenerationError("the KV store is full")
        return heapq.heappop(self._free)

    def give_back(self, pages: list[int]) -> None:
        for page in pages:
            heapq.heappush(self._free, page)


class PagedContext:
    """One sequence's tokens, and a tree of continuations that share their KV.

    `commit` walks down the tree: the slots on the way join the sequence where they are, and the limbs that
    were not taken are freed. That is both the target's rollback and the draft's keeping of the winner.
    """

    def __init__(self, pool: PagePool, tokens: Tokens, max_context: int) -> None:
        self.tokens = list(tokens)
        self._pool = pool
        self._pages: list[int] = []
        self._spare: list[int] = []  # a heap of the unused slots in those pages
        self._slots = np.empty(max_context, np.int32)
        self._stored = 0  # tokens[:stored] have KV, in _slots
        self._tree: dict[Tokens, int] = {}  # continuation -> its last token's slot; empty unless all is stored

    def place(self, suffix: Tokens) -> tuple[NDArray[np.int32], int]:
        """The slots of tokens + suffix, and how many of the first are not new. The caller fills the rest."""
        length, old = len(self.tokens), self._stored
        for position in range(self._stored, length):
            self._slots[position] = self._take_slot()
        self._stored = length
        for depth in range(len(suffix)):
            node = suffix[: depth + 1]
            if node in self._tree:
                old += 1
            else:
                self._tree[node] = self._take_slot()
            self._slots[length + depth] = self._tree[node]
        return self._slots[: length + len(suffix)].copy(), old

    def commit(self, tokens: Tokens) -> None:
        self.tokens += tokens
        tree, self._tree = self._tree, {}
        for node, slot in tree.items():  # Parents come before their children.
            if node == tokens[: len(node)]:
                self._slots[self._stored] = slot
                self._stored += 1
            elif node[: len(tokens)] == tokens:
                self._tree[node[len(tokens) :]] = slot
            else:
                heapq.heappush(self._spare, slot)

    def close(self) -> None:
        self._pool.give_back(self._pages)
        self._pages = []

    def _take_slot(self) -> int:
        if not self._spare:
            page = self._pool.take()
            self._pages.append(page)
            self._spare = list(range(page * PAGE_SLOTS, (page + 1) * PAGE_SLOTS))
        return heapq.heappop(self._spare)
