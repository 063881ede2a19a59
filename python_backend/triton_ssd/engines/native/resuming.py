"""A sequence of a model with sliding or recurrent layers. `snapshots.py` has the pool that it draws on.

    folded - lookback    folded                  stored
    ......|-----------------|-----------------------|─┬─ nodes
          what rows read    accepted since the        └─ nodes
          of earlier tokens last pass

Only the tokens and nodes on the drawn line have places. The recurrent state has taken in the tokens before `folded`.
A commit does no arithmetic: the next pass *folds* the accepted tokens into the state, from the inputs at their places.
It leaves out the last token, whose row may have to run again. No node has a state, so none is ever rolled back.
"""

import numpy as np

from triton_ssd.engines.local.decoder import RERENDERED_TOKENS
from triton_ssd.engines.native.kv import Fold, PagedContext
from triton_ssd.engines.native.pool import PAGE_TOKENS, Page, Slots
from triton_ssd.engines.native.snapshots import NO_PLACE, Priority, Snapshot, SnapshotPool
from triton_ssd.speculation.paths import Tokens

# Another user's prompt may differ from this one in the whole question. So further snapshots lie ever further from its
# end, each this many times as far. The other prompt then runs at most about so many times its own part.
_SNAPSHOT_SPACING = 4


class ResumingContext(PagedContext):
    pool: SnapshotPool

    def __init__(self, pool: SnapshotPool, tokens: Tokens, max_context: int, salt: str = "") -> None:
        super().__init__(pool, tokens, max_context, salt)
        self._first_held = 0  # The stored tokens from here on have places.
        self._planned: dict[int, Priority] = {}  # the prompt's snapshots, by length
        self._unfinished: dict[int, Snapshot] = {}  # by length
        self._latest: Snapshot | None = None  # for a next turn, or for this sequence after a preemption

    def rewind_for(self, position: int) -> None:
        if position < min(self.stored, max(self.folded, len(self.tokens) - 1)):
            self.close()

    def place(self, suffix: Tokens) -> tuple[list[int], int]:
        self._own_a_state()
        return super().place(suffix)

    def fold(self, path: int, rows: range) -> Fold | None:
        start = self.folded
        self.folded = max(start, len(self.tokens) - 1)
        snapshots = self._start_snapshots(start, self.folded)
        if self.state is None:
            return None
        saves = {length: each.state for length, each in snapshots.items() if each.state is not None}
        return Fold(path, rows, self.state, start, self.folded, saves)

    def commit(self, tokens: Tokens) -> None:
        super().commit(tokens)
        for length, snapshot in sorted(self._unfinished.items()):
            page = self._pages[length // PAGE_TOKENS - 1]
            self.pool.finish_snapshot(snapshot, page, self._slots[self._first_read(length) : length])
        self._unfinished = {}
        if (first := self._first_read(self.folded)) > self._first_held:
            self.pool.let_go(self._slots[self._first_held : first])
            self._first_held = first

    def reuse(self, upcoming: Tokens) -> int:
        self.commit(())
        length, tokens = len(self.tokens), (*self.tokens, *upcoming)
        pages = self.pool.find(self._last_page, tokens[self._shared :])
        matched = self._shared + len(pages) * PAGE_TOKENS
        if count := self._count_resumable(pages):
            self._resume_after(pages[:count])
        if not self._planned:
            self._planned = _plan_snapshots(len(tokens), matched, self.stored)
        self.tokens += tokens[length : self.stored]
        return len(self.tokens) - length

    def close(self) -> None:
        self._snapshot_last_round()
        self.pool.let_go(self._held)
        for snapshot in self._unfinished.values():
            self.pool.drop(snapshot)
        if self.state is not None:
            self.pool.give_back_state(self.state)
        super().close()
        self.state, self.folded = None, 0
        self._first_held, self._unfinished = 0, {}

    @property
    def _held(self) -> Slots:
        return self._slots[self._first_held : self.stored]

    def _first_read(self, position: int) -> int:
        """The first token whose place the row at this position reads."""
        return max(0, position - self.pool.lookback)

    def _own_a_state(self) -> None:
        if self.state is None and self.pool.sizes.states:
            self.state = self.pool.take_state()

    def _start_snapshots(self, start: int, stop: int) -> dict[int, Snapshot]:
        """Start those that are due while the tokens from `start` to `stop` are folded. Later ones get room first."""
        last_page_end = stop - stop % PAGE_TOKENS
        if last_page_end <= start:
            return {}
        if self._latest and self._latest.priority == Priority.TRANSIENT:
            self.pool.drop(self._latest)
        started = {}
        wanted = {last_page_end: Priority.TRANSIENT} | self._planned
        for length, priority in sorted(wanted.items(), reverse=True):
            if start < length <= stop and (snapshot := self.pool.start_snapshot(priority)):
                started[length] = snapshot
        self._latest = started.get(last_page_end)
        self._unfinished |= started
        return started

    def _snapshot_last_round(self) -> None:
        """No pass folds the last round's tokens. Without a state none is needed, so a next turn can reuse them too."""
        end = self._shared
        if end <= self.folded or self.pool.sizes.states:
            return
        if snapshot := self.pool.start_snapshot(Priority.TRANSIENT):
            self.pool.finish_snapshot(snapshot, self._pages[-1], self._slots[self._first_read(end) : end])

    def _count_resumable(self, pages: list[Page]) -> int:
        """The most of these next pages after which the pool has all that the following row reads."""
        if not pages:
            return 0
        slots = np.concatenate([self._slots[: self._shared], *(page.slots for page in pages)])
        lost = np.concatenate([[0], np.cumsum(self.pool.places[slots] == NO_PLACE)])  # before each position
        for count in range(len(pages), 0, -1):
            end = self._shared + count * PAGE_TOKENS
            if self.pool.has_state(pages[count - 1]) and lost[end] == lost[self._first_read(end)]:
                return count
        return 0

    def _resume_after(self, pages: list[Page]) -> None:
        # A sequence that resumes again follows another through the same prompt. If it made each snapshot on the way
        # last, they would evict those of all other prompts.
        if not self.stored:
            self.pool.count_use(pages[-1])
        self.prune()
        # The new window may overlap the old one, so those places stay held until the new ones are.
        shared_before = self._slots[self._first_held : self._shared].copy()
        for page in pages:
            self.pool.acquire(*page.key)
            super()._switch_to(page)
        self.folded, self._first_held = self.stored, self._first_read(self.stored)
        self.pool.hold(self._held)
        self.pool.let_go(shared_before)
        saved = self.pool.saved_state(pages[-1])
        self._own_a_state()
        if saved is not None and self.state is not None and saved != self.state:
            self.pool.copies.append((saved, self.state))

    def _switch_to(self, page: Page) -> None:
        start, end = max(self._shared, self._first_held), self._shared + PAGE_TOKENS
        self.pool.hold_instead(np.array(page.slots[start - self._shared :], np.int32), self._slots[start:end])
        super()._switch_to(page)


def _plan_snapshots(length: int, matched: int, resumed: int) -> dict[int, Priority]:
    """Where a prompt gets snapshots. The pool had pages for `matched` of its tokens, and a snapshot at `resumed`."""

    def page_end(distance: int) -> int:
        return (length - distance) // PAGE_TOKENS * PAGE_TOKENS

    planned, distance = {}, RERENDERED_TOKENS * _SNAPSHOT_SPACING
    is_later_turn = 2 * resumed > length  # Nobody else will share its new part.
    while distance < length and not is_later_turn:
        planned[page_end(distance)] = Priority.TENTATIVE
        distance *= _SNAPSHOT_SPACING
    planned[page_end(RERENDERED_TOKENS)] = Priority.PROMPT_END
    planned[matched] = Priority.USED  # Where two prompts have parted, a third is likely to.
    return planned
