"""Continuous batching: which sequences are in the next round."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from triton_ssd.errors import TooLongError
from triton_ssd.pipeline.sequence import Sequence
from triton_ssd.pipeline.telemetry.observer import Ending
from triton_ssd.ranges import MAX_INT
from triton_ssd.speculation.messages import KvUsage

# A sequence joins only if all could then grow by this many tokens. Or it would be preempted right after its prefill.
HEADROOM = 32
# Of the room that long prompts have yet to fill, newcomers may take this share. They keep it for most of that prefill.
_LENT_SHARE = 0.25


@dataclass
class _Tenant:
    sequences: dict[Sequence, None] = field(default_factory=dict)  # as they arrived
    ranks: list[int] = field(default_factory=list)  # one in each turn of the line; the lowest goes first there


class Batch:
    """All sequences stand in one line, and each runs if it fits beside those that run before it in the line.

    So one that fits passes one that waits, and costs it nothing: the passer is preempted once its room is all that
    the other lacks. The first always fits, because a request that could outgrow the store alone is refused. So the
    first always gets on, and each becomes the first.

    The line has turns: every tenant's first sequence, then every tenant's second, and so on. When a running sequence
    ends, those of its tenant that move up go to the back of their new turns. So slots that do not divide evenly go
    round, and a sequence never falls behind another tenant's because a later one has ended.
    """

    def __init__(self, max_sequences: int) -> None:
        self.running: list[Sequence] = []
        self.kv = KvUsage()  # the target's store, once it has told
        self._max_sequences = max_sequences
        self._tenants: dict[str, _Tenant] = {}
        self._ranks = count()
        self._line: list[Sequence] = []  # made anew after an arrival or an end

    def __len__(self) -> int:
        return sum(len(tenant.sequences) for tenant in self._tenants.values())

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for tenant in self._tenants.values() for sequence in tenant.sequences]

    def add(self, sequence: Sequence) -> None:
        tenant = self._tenants.setdefault(sequence.request.tenant, _Tenant())
        tenant.sequences[sequence] = None
        tenant.ranks.append(next(self._ranks))
        self._line = []
        sequence.on_end.callback(self._remove, sequence)
        if self.kv.total:
            _fit(sequence, self.kv)

    def is_queued(self, sequence: Sequence) -> bool:
        """Whether it waits, and has no token yet."""
        return not sequence.round and sequence not in self.running

    def giving_way_to(self, tenant: str) -> Sequence | None:
        """The sequence that leaves a full queue for a new one of this tenant, if any.

        It is the last in line of the tenant with the most sequences, who must not end up with fewer than this one.
        """
        most = max((each.sequences for each in self._tenants.values()), key=len)
        if len(most) < len(self._tenants.get(tenant, _Tenant()).sequences) + 2:
            return None
        return max(filter(self.is_queued, reversed(most)), key=lambda each: each.request.priority, default=None)

    def set_kv(self, kv: KvUsage) -> None:
        self.kv = kv
        for sequence in self.sequences:
            _fit(sequence, kv)

    def choose(self) -> list[Sequence]:
        """The next round's sequences. Leaving one out of a round closes it in both models."""
        line = self._line = self._line or self._new_line()
        chosen = [sequence for sequence in line if sequence.target_state.suspect][:1] or self._fitting(line)
        for sequence in set(self.running).difference(chosen):
            sequence.record.preempted()
        for sequence in set(chosen).difference(self.running):
            sequence.record.admitted()
            sequence.output.wake()  # Its keep-alives get quicker.
        self.running = chosen
        return chosen

    def room_for_nodes(self) -> int:
        """In the proposals of a round: what is kept for them, and what no sequence needs. So trees give way first."""
        kept = sum(sequence.kv_after(0) - len(sequence.tokens) for sequence in self.running if sequence.decoding)
        return kept + max(0, _room_beside(self.running, 0, self.kv))

    def _new_line(self) -> list[Sequence]:
        positions = {
            sequence: (turn, tenant.ranks[turn])
            for tenant in self._tenants.values()
            for turn, sequence in enumerate(_own_line(tenant))
        }
        return sorted(positions, key=positions.__getitem__)

    def _fitting(self, line: list[Sequence]) -> list[Sequence]:
        most = min(self._max_sequences, self.kv.sequences or self._max_sequences)
        if _room_beside(head := line[:most], HEADROOM, self.kv) >= 0:
            return head
        room, running = _Room(self.kv), set(self.running)
        return list(islice((each for each in line if room.take(each, each in running)), most))

    def _remove(self, sequence: Sequence) -> None:
        tenant = self._tenants[sequence.request.tenant]
        tenant.ranks.pop()
        if sequence in self.running:
            turn = _own_line(tenant).index(sequence)
            tenant.ranks[turn:] = [next(self._ranks) for _ in tenant.ranks[turn:]]
        del tenant.sequences[sequence]
        if not tenant.sequences:
            del self._tenants[sequence.request.tenant]
        self.running = [other for other in self.running if other is not sequence]  # A round may hold the old list.
        self._line = []


class _Need(NamedTuple):
    """What some sequences take of the target's stores, in tokens."""

    slots: int = 0
    places: int = 0  # for the recent values of sliding and recurrent layers, as if no sequences shared any

    def plus(self, sequence: Sequence, new_tokens: int, kv: KvUsage, shared: int = 0) -> "_Need":
        slots = sequence.kv_after(new_tokens) - shared
        return _Need(self.slots + slots, self.places + sequence.places_after(new_tokens, kv.reach))

    def leaves(self, kv: KvUsage, unfilled: int = 0) -> int:
        """Room for further tokens, which is negative if this does not fit. Only a filled slot can have a place."""
        slots = self.slots - unfilled
        room = kv.total - slots
        return min(room, kv.recent_total - min(self.places, slots)) if kv.recent_total else room


def _room_beside(sequences: Iterable[Sequence], new_tokens: int, kv: KvUsage) -> int:
    need = _Need()
    for sequence in sequences:
        need = need.plus(sequence, new_tokens, kv)
    return need.leaves(kv)


class _Room:
    """What the sequences chosen so far leave of the target's stores."""

    def __init__(self, kv: KvUsage) -> None:
        self._kv = kv
        self._now = self._soon = _Need()  # in this round, and after all have grown by HEADROOM
        self._spare = 0  # counted as taken, but not filled in this round
        self._stored: set[int] = set()  # pages of prompts, which a sequence with the same prefix gets for nothing

    def take(self, sequence: Sequence, running: bool) -> bool:
        kv = self._kv
        pages = sequence.pages(kv.page_tokens) if kv.page_tokens else ()
        found = bisect_left(pages, True, key=lambda page: page not in self._stored)
        # Where there is a reserve, a prefill may compute the shared pages again, each in slots of its own at first.
        unshared = 1 if kv.reserve and not sequence.decoding else 0
        shared = max(0, found - unshared) * kv.page_tokens
        now, soon = self._now.plus(sequence, 0, kv, shared), self._soon.plus(sequence, HEADROOM, kv, shared)
        spare = self._spare + max(0, sequence.target_state.spare_kv - shared)
        if (now.leaves(kv, spare) if running else soon.leaves(kv, int(spare * _LENT_SHARE))) < 0:
            return False
        self._now, self._soon, self._spare = now, soon, spare
        if sequence.decoding:
            self._stored.update(pages[found:])
        return True


def _own_line(tenant: _Tenant) -> list[Sequence]:
    """By priority, and within one, every caller's first sequence before any caller's second."""
    counts: Counter[str] = Counter()

    def turn(sequence: Sequence) -> tuple[int, int]:
        counts[key := sequence.request.fairness_key or sequence.id] += 1
        return sequence.request.priority, counts[key]

    return sorted(tenant.sequences, key=turn)


def _fit(sequence: Sequence, kv: KvUsage) -> None:
    if kv.recent_total:
        sequence.keep_to_lookahead()
    has_places = not kv.recent_total or sequence.places_after(sequence.max_length, kv.reach) <= kv.recent_total
    kv_tokens = kv.total if has_places else min(kv.total, kv.recent_total)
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
