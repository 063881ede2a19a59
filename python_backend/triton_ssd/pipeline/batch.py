"""Continuous batching: which sequences are in the next round."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from triton_ssd.errors import TooLongError
from triton_ssd.pipeline.sequence import Sequence
from triton_ssd.pipeline.telemetry.recorder import Ending
from triton_ssd.ranges import MAX_INT
from triton_ssd.speculation.messages import KvUsage

# A sequence is admitted only if all could then grow by this many tokens. Or it would be preempted after its prefill.
HEADROOM = 32
# New sequences may borrow this share of the KV that long prompts have yet to fill. They keep it for most of a prefill.
_LENT_SHARE = 0.25


@dataclass
class _Tenant:
    sequences: dict[Sequence, None] = field(default_factory=dict)  # in the order of their arrival
    tiebreakers: list[int] = field(default_factory=list)  # one for each turn. In a turn, the lowest goes first.


class Batch:
    """All sequences stand in one queue, and each runs if it fits beside those that run ahead of it.

    So a small sequence may overtake one that waits, but never delays it: it is preempted as soon as its KV is all that
    the other lacks. The first always fits, because a request that could outgrow the store alone is refused. So none
    starves.

    The queue has *turns*: every tenant's first sequence, then every tenant's second, and so on. When a running sequence
    ends, those of its tenant that move up go to the back of their new turns. So where the batch does not divide evenly,
    the tenants alternate, and a sequence never falls behind another tenant's because a later one has ended.
    """

    def __init__(self, max_sequences: int) -> None:
        self.running: list[Sequence] = []
        self.kv = KvUsage()  # the target's store, whose total is 0 until the target has replied
        self._max_sequences = max_sequences
        self._tenants: dict[str, _Tenant] = {}
        self._tiebreakers = count()
        self._queue: list[Sequence] = []  # An arrival or an end empties it, and `choose` sorts it anew.

    def __len__(self) -> int:
        return sum(len(tenant.sequences) for tenant in self._tenants.values())

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for tenant in self._tenants.values() for sequence in tenant.sequences]

    def add(self, sequence: Sequence) -> None:
        tenant = self._tenants.setdefault(sequence.request.tenant, _Tenant())
        tenant.sequences[sequence] = None
        tenant.tiebreakers.append(next(self._tiebreakers))
        self._queue = []
        sequence.on_end.callback(self._remove, sequence)
        if self.kv.total:
            _fit_or_refuse(sequence, self.kv)

    def is_queued(self, sequence: Sequence) -> bool:
        return not sequence.round and sequence not in self.running

    def displaced_by(self, tenant: str) -> Sequence | None:
        """The sequence that leaves a full queue for a new one of this tenant, if any.

        It is the last of the tenant with the most sequences, who must not end up with fewer than this one.
        """
        most = max((each.sequences for each in self._tenants.values()), key=len)
        if len(most) < len(self._tenants.get(tenant, _Tenant()).sequences) + 2:
            return None
        return max(filter(self.is_queued, reversed(most)), key=lambda each: each.request.priority, default=None)

    def set_kv(self, kv: KvUsage) -> None:
        self.kv = kv
        for sequence in self.sequences:
            _fit_or_refuse(sequence, kv)

    def choose(self) -> list[Sequence]:
        """The next round's sequences. Leaving one out preempts it: both models close it, and later recompute it."""
        if not self._queue:
            self._queue = self._sorted_queue()
        suspects = [sequence for sequence in self._queue if sequence.target_state.suspect]
        chosen = suspects[:1] if suspects else self._fitting(self._queue)  # A suspect of a failed pass runs alone.
        for sequence in set(self.running).difference(chosen):
            sequence.tracker.preempted()
        for sequence in set(chosen).difference(self.running):
            sequence.tracker.admitted()
            sequence.output.wake()  # A running request has more frequent keep-alives.
        self.running = chosen
        return chosen

    def room_for_nodes(self) -> int:
        """The most nodes in a round's proposals: those that KV is reserved for, and as many as KV is free for."""
        reserved = sum(sequence.kv_after(0) - len(sequence.tokens) for sequence in self.running if sequence.decoding)
        return reserved + max(0, _room_beside(self.running, 0, self.kv))

    def _sorted_queue(self) -> list[Sequence]:
        positions = {
            sequence: (turn, tenant.tiebreakers[turn])
            for tenant in self._tenants.values()
            for turn, sequence in enumerate(_own_queue(tenant))
        }
        return sorted(positions, key=positions.__getitem__)

    def _fitting(self, queue: list[Sequence]) -> list[Sequence]:
        most = min(self._max_sequences, self.kv.sequences or self._max_sequences)
        if _room_beside(queue[:most], HEADROOM, self.kv) >= 0:  # Usually they fit even if they share no prefix.
            return queue[:most]
        admission, running = _Admission(self.kv), set(self.running)
        return list(islice((each for each in queue if admission.admit(each, each in running)), most))

    def _remove(self, sequence: Sequence) -> None:
        tenant = self._tenants[sequence.request.tenant]
        tenant.tiebreakers.pop()
        if sequence in self.running:
            turn = _own_queue(tenant).index(sequence)
            tenant.tiebreakers[turn:] = [next(self._tiebreakers) for _ in tenant.tiebreakers[turn:]]
        del tenant.sequences[sequence]
        if not tenant.sequences:
            del self._tenants[sequence.request.tenant]
        self.running = [other for other in self.running if other is not sequence]  # A round may hold the old list.
        self._queue = []


class _Demand(NamedTuple):
    """What some sequences take of the target's stores, in tokens."""

    slots: int = 0
    places: int = 0  # in the recent store, as if no sequences shared any

    def plus(self, sequence: Sequence, new_tokens: int, kv: KvUsage, shared: int = 0) -> "_Demand":
        slots = sequence.kv_after(new_tokens) - shared
        return _Demand(self.slots + slots, self.places + sequence.places_after(new_tokens, kv.lookback))

    def room_in(self, kv: KvUsage, unfilled: int = 0) -> int:
        """The room that is left for further tokens, which is negative if this does not fit."""
        slots = self.slots - unfilled
        if not kv.recent_total:
            return kv.total - slots
        places = min(self.places, slots)  # Only a filled slot can have a place.
        return min(kv.total - slots, kv.recent_total - places)


def _room_beside(sequences: Iterable[Sequence], new_tokens: int, kv: KvUsage) -> int:
    demand = _Demand()
    for sequence in sequences:
        demand = demand.plus(sequence, new_tokens, kv)
    return demand.room_in(kv)


class _Admission:
    """Admits sequences to one round, one by one, and counts a prefix that several share only once."""

    def __init__(self, kv: KvUsage) -> None:
        self._kv = kv
        self._now = self._soon = _Demand()  # in this round, and after all have grown by HEADROOM
        self._unfilled = 0  # the slots of those demands that prefills will not fill in this round
        self._stored: set[int] = set()  # the hashes of the pages that admitted sequences have stored

    def admit(self, sequence: Sequence, running: bool) -> bool:
        kv = self._kv
        pages = sequence.page_hashes(kv.page_tokens) if kv.page_tokens else ()
        found = bisect_left(pages, True, key=lambda page: page not in self._stored)  # The stored pages are a prefix.
        shared = found * kv.page_tokens
        if found and kv.reserve and not sequence.decoding:
            shared -= kv.page_tokens  # Such a store may compute shared pages again, each in new slots at first.
        now = self._now.plus(sequence, 0, kv, shared)
        soon = self._soon.plus(sequence, HEADROOM, kv, shared)
        unfilled = self._unfilled + max(0, sequence.target_state.spare_kv - shared)
        room = now.room_in(kv, unfilled) if running else soon.room_in(kv, int(unfilled * _LENT_SHARE))
        if room < 0:
            return False
        self._now, self._soon, self._unfilled = now, soon, unfilled
        if sequence.decoding:
            self._stored.update(pages[found:])
        return True


def _own_queue(tenant: _Tenant) -> list[Sequence]:
    """A tenant's sequences by priority, and within a priority, every caller's first before any caller's second."""
    counts: Counter[str] = Counter()
    positions = {}
    for sequence in tenant.sequences:
        caller = sequence.request.fairness_key or sequence.id
        counts[caller] += 1
        positions[sequence] = sequence.request.priority, counts[caller]
    return sorted(positions, key=positions.__getitem__)


def _fit_or_refuse(sequence: Sequence, kv: KvUsage) -> None:
    """Cut the sequence's length to the store if the request leaves that open. Refuse it if it can never fit."""
    kv_tokens = kv.total
    if kv.recent_total:
        sequence.keep_to_lookahead()
        if sequence.places_after(sequence.max_length, kv.lookback) > kv.recent_total:
            kv_tokens = min(kv.total, kv.recent_total)
    request, prompt = sequence.request, len(sequence.request.prompt)
    if request.max_tokens in (None, MAX_INT):
        sequence.max_length = min(sequence.max_length, max(kv_tokens, prompt + (request.min_tokens or 1)))
    if sequence.max_length > kv_tokens:
        sequence.fail(
            Ending.INVALID,
            f"the prompt's {prompt} tokens and {sequence.max_length - prompt} of output can never fit in the KV store, "
            f"which holds {kv_tokens}; shorten the prompt, lower max_tokens, or raise the server's --kv-memory",
            TooLongError,
        )
