"""Which slot of the KV store holds which token of a sequence."""

from typing import NamedTuple

import numpy as np

from triton_ssd.engines.native.pool import PAGE_TOKENS, Page, SlotPool, Slots
from triton_ssd.speculation.paths import Tokens


class Fold(NamedTuple):
    """What a pass does with one sequence's recurrent state.

    It takes the tokens from `start` to `stop` into the state. Those that have rows come first among the sequence's, in
    order. Every later row goes on from that state along its own path, and leaves the state as it is.
    """

    path: int  # any of the sequence's
    rows: range  # all of the sequence's
    state: int  # It has taken in `start` tokens. If that is none, it counts as zeros, whatever it holds.
    start: int
    stop: int
    saves: dict[int, int]  # by a length above `start` and up to `stop`: another state that gets a copy there


class PagedContext:
    """One sequence's tokens, and a tree of continuations that share their KV.

    `commit` walks down the tree: the slots on the way join the sequence where they are, and the branches that
    were not taken are freed. That is both the target's rollback and the draft's keeping of a subtree.
    Only then do full pages go to the pool for sharing, so a pass that broke off spoils no other sequence.
    """

    def __init__(self, pool: SlotPool, tokens: Tokens, max_context: int, salt: str = "") -> None:
        self.tokens = list(tokens)
        self.stored = 0
        self.state: int | None = None  # Only a `ResumingContext` has one, and it has taken in `folded` tokens.
        self.folded = 0
        self.pool, self._salt = pool, salt
        self._slots = np.empty(max_context, np.int32)
        self._pages: list[Page] = []  # of the first stored tokens. The slots of the rest are this context's own.
        self._tree: dict[Tokens, int] = {}  # continuation -> its last token's slot; empty unless all is stored

    @property
    def prefix(self) -> Slots:
        return self._slots[: self.stored]

    def rewind_for(self, position: int) -> None:
        """Prepare for a row at this position. If that row reads what is forgotten, all tokens run again."""

    def fold(self, path: int, rows: range) -> Fold | None:
        """Plan what a pass does with the state, once all its rows are placed. These `rows` are this sequence's."""
        return None

    def place(self, suffix: Tokens) -> tuple[list[int], int]:
        """Give every token a slot, and the suffix too. The caller fills the new ones.

        Returns the suffix's slots, and how many of the first of tokens + suffix are not new.
        """
        old, length = self.stored, len(self.tokens)
        if old < length:
            self._slots[old:length] = self.pool.take(length - old)
            self.stored = length
        nodes = [suffix[: depth + 1] for depth in range(len(suffix))]
        if new := [node for node in nodes if node not in self._tree]:
            self._tree.update(zip(new, self.pool.take(len(new)), strict=True))
        return [self._tree[node] for node in nodes], old + len(nodes) - len(new)

    def has(self, path: Tokens) -> bool:
        """Whether there is KV for all tokens, and then for this continuation."""
        return path in self._tree if path else self.stored == len(self.tokens)

    def graft(self, path: Tokens, slot: int) -> None:
        """Take over a slot from the pool, which holds the last token of a continuation whose parent it has."""
        if self._tree.setdefault(path, slot) != slot:
            self.pool.give_back([slot])

    def commit(self, tokens: Tokens) -> None:
        if tokens:
            self.tokens += tokens
            self._descend(tokens)
        while self._shared + PAGE_TOKENS <= self.stored:
            start = self._shared
            key = self._last_page, tuple(self.tokens[start : start + PAGE_TOKENS])
            if page := self.pool.acquire(*key):
                self._switch_to(page)
            else:
                self._pages.append(self.pool.add(*key, self._slots[start : start + PAGE_TOKENS].tolist()))

    def reuse(self, upcoming: Tokens) -> int:
        self.commit(())
        length, tokens = len(self.tokens), (*self.tokens, *upcoming)
        while page := self.pool.acquire(self._last_page, tokens[self._shared : self._shared + PAGE_TOKENS]):
            self.prune()
            self._switch_to(page)
        self.tokens += tokens[length : self.stored]
        return len(self.tokens) - length

    def prune(self) -> None:
        self.pool.give_back(list(self._tree.values()))
        self._tree = {}

    def close(self) -> None:
        self.prune()
        self.pool.give_back(self._slots[self._shared : self.stored].tolist())
        self.pool.release(self._pages)
        self._pages, self.stored = [], 0

    @property
    def _shared(self) -> int:
        return len(self._pages) * PAGE_TOKENS

    @property
    def _last_page(self) -> Page | str:
        return self._pages[-1] if self._pages else self._salt

    def _descend(self, tokens: Tokens) -> None:
        tree, self._tree = self._tree, {}
        lost = []
        for node, slot in tree.items():  # Parents come before their children.
            if node == tokens[: len(node)]:
                self._slots[self.stored] = slot
                self.stored += 1
            elif node[: len(tokens)] == tokens:
                self._tree[node[len(tokens) :]] = slot
            else:
                lost.append(slot)
        self.pool.give_back(lost)

    def _switch_to(self, page: Page) -> None:
        """Use the pool's KV for the next page, and free what this context has of its own for it."""
        start, end = self._shared, self._shared + PAGE_TOKENS
        self.pool.give_back(self._slots[start : min(end, self.stored)].tolist())
        self._slots[start:end] = page.slots
        self.stored = max(end, self.stored)
        self._pages.append(page)
