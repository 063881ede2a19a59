"""The pool of a model with sliding attention, or with layers that have a recurrent state.

Such a layer keeps values only for a sequence's last few tokens and for its tree, at *places* in a small store of their
own. So a shared page is not enough to go on from. It also takes a *snapshot* at the page's end, which keeps the places
of the tokens just before that, and a copy of the state.
"""

from collections import OrderedDict
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np

from triton_ssd.engines.native.pool import FreeList, Page, SlotPool, Slots
from triton_ssd.engines.planning.capacity import StoreSizes
from triton_ssd.errors import GenerationError
from triton_ssd.speculation.messages import KvUsage

NO_PLACE = -1
_TENTATIVE_SHARE = 0.25  # Once room is short, at most this share of the snapshots is tentative.


class Priority(IntEnum):
    TRANSIENT = 0  # It is at a sequence's latest page. The sequence drops it for the one on its next page.
    TENTATIVE = 1  # It is where another prompt may part from this one.
    PROMPT_END = 2  # It is where a next turn goes on, if the template rewrites the answer.
    USED = 3  # One prompt has resumed from it. A conversation does so once, and moves on.
    IN_DEMAND = 4  # A further prompt has resumed from it.


@dataclass(eq=False)
class Snapshot:
    state: int | None  # None if the model has no recurrent layers
    priority: Priority
    page: Page | None = None  # None until the pass that writes it has ended
    slots: Slots = field(default_factory=lambda: np.empty(0, np.int32))  # whose places it keeps


class SnapshotPool(SlotPool):
    """Every place and every state is free, kept only by a snapshot (and so given up on demand), or in use."""

    def __init__(self, sizes: StoreSizes, lookback: int) -> None:
        super().__init__(sizes.slots)
        self.sizes, self.lookback = sizes, lookback
        self.places = np.full(sizes.slots, NO_PLACE, np.int32)
        self._users = np.zeros(sizes.slots, np.int32)  # for each slot: the sequences that may read its place
        self._keepers = np.zeros(sizes.slots, np.int32)  # for each slot: the snapshots that keep its place
        self._places_in_use = 0
        self._free_places, self._free_states = FreeList(sizes.recent), FreeList(sizes.states)
        self._snapshots: OrderedDict[Page, Snapshot] = OrderedDict()  # the longest unused first
        self._unfinished: list[Snapshot] = []

    def usage(self) -> KvUsage:
        usage, reserve = super().usage(), self.sizes.reserve
        total = usage.total - reserve
        return replace(
            usage,
            total=total,
            reusable=max(0, min(usage.reusable, total - usage.in_use)),
            recent_total=self.sizes.recent - reserve,
            recent_in_use=self._places_in_use,
            lookback=self.lookback,
            sequences=self.sizes.sequences or self.sizes.states,
            reserve=reserve,
        )

    def take(self, count: int) -> list[int]:
        """Each slot comes with a place, which the caller holds."""
        if count > self.sizes.recent - self._places_in_use:
            raise GenerationError("the KV store is full")
        slots = super().take(count)
        while count > len(self._free_places):
            self._evict_snapshot()
        self.places[slots] = self._free_places.take(count)
        self.hold(np.array(slots, np.int32))
        return slots

    def give_back(self, slots: list[int]) -> None:
        own = np.array(slots, np.int32)
        self.let_go(own[self._users[own] > 0])
        super().give_back(slots)

    def hold(self, slots: Slots) -> None:
        """These slots keep their places until `let_go`."""
        self._places_in_use += int(np.count_nonzero(self._users[slots] == 0))
        self._users[slots] += 1

    def let_go(self, slots: Slots) -> None:
        self._users[slots] -= 1
        self._places_in_use -= int(np.count_nonzero(self._users[slots] == 0))
        self._free_unwanted(slots)

    def hold_instead(self, shared: Slots, own: Slots) -> None:
        """Hold `shared` for the same tokens as `own`. A shared slot that has lost its place gets the caller's."""
        lost = self.places[shared] == NO_PLACE
        self.places[shared[lost]] = self.places[own[lost]]
        self.places[own[lost]] = NO_PLACE
        self.hold(shared)

    def take_state(self) -> int:
        while not self._free_states:
            if self._snapshots:
                self._evict_snapshot()
            elif self._unfinished:
                self.drop(self._unfinished[0])
            else:
                raise GenerationError("the KV store has no recurrent state left")
        return self._free_states.take(1)[0]

    def give_back_state(self, state: int) -> None:
        self._free_states.give_back([state])

    def start_snapshot(self, priority: Priority) -> Snapshot | None:
        """A snapshot for the coming pass to write, if there is room. It never takes the state of an unfinished one."""
        if self.sizes.states and not (self._free_states or self._snapshots):
            return None
        snapshot = Snapshot(self.take_state() if self.sizes.states else None, priority)
        self._unfinished.append(snapshot)
        return snapshot

    def finish_snapshot(self, snapshot: Snapshot, page: Page, slots: Slots) -> None:
        """Offer it to other sequences. `slots` are those of the last `lookback` tokens, which the caller holds."""
        if snapshot not in self._unfinished:
            return
        if earlier := self._snapshots.get(page):
            earlier.priority = max(earlier.priority, snapshot.priority)
            self.drop(snapshot)
            return
        self._unfinished.remove(snapshot)
        snapshot.page, snapshot.slots = page, slots.copy()
        self._keepers[slots] += 1
        self._snapshots[page] = snapshot

    def has_state(self, page: Page) -> bool:
        """Whether a sequence that goes on after this page finds the state that it needs, if any."""
        return not self.sizes.states or page in self._snapshots

    def saved_state(self, page: Page) -> int | None:
        """The state that was saved after this page, if any. It lasts until the next pass."""
        snapshot = self._snapshots.get(page)
        return snapshot.state if snapshot else None

    def count_use(self, page: Page) -> None:
        """A prompt resumes after this page."""
        if not (snapshot := self._snapshots.get(page)):
            return
        if snapshot.priority < Priority.USED:
            snapshot.priority = Priority.USED
        else:
            snapshot.priority = Priority.IN_DEMAND
            self._snapshots.move_to_end(page)

    def drop(self, snapshot: Snapshot) -> None:
        if snapshot in self._unfinished:
            self._unfinished.remove(snapshot)
        elif snapshot.page and self._snapshots.get(snapshot.page) is snapshot:
            del self._snapshots[snapshot.page]
        else:
            return
        self._keepers[snapshot.slots] -= 1
        self._free_unwanted(snapshot.slots)
        if snapshot.state is not None:
            self.give_back_state(snapshot.state)

    def _evict_snapshot(self) -> None:
        """Old tentative ones go first, since few are used. Then the oldest, but one in demand gets a second chance."""
        tentative = [each for each in self._snapshots.values() if each.priority == Priority.TENTATIVE]
        if len(tentative) > _TENTATIVE_SHARE * len(self._snapshots):
            self.drop(tentative[0])
            return
        page, oldest = next(iter(self._snapshots.items()))
        while oldest.priority == Priority.IN_DEMAND:
            oldest.priority = Priority.USED
            self._snapshots.move_to_end(page)
            page, oldest = next(iter(self._snapshots.items()))
        self.drop(oldest)

    def _evict(self, page: Page) -> None:
        if snapshot := self._snapshots.get(page):
            self.drop(snapshot)
        super()._evict(page)

    def _free_unwanted(self, slots: Slots) -> None:
        is_unused = (self._users[slots] == 0) & (self._keepers[slots] == 0)
        unwanted = slots[is_unused & (self.places[slots] != NO_PLACE)]
        self._free_places.give_back(self.places[unwanted].tolist())
        self.places[unwanted] = NO_PLACE
