"""The store of earlier answers, which lookup searches for later requests.

How many tokens a round gives tells a client what the store holds (arXiv 2411.01076). So each salt of each tenant has
indexes of its own, and shares not even a hash table with another. Only the memory is shared.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from triton_ssd.speculation.lookup.ngrams import BOUNDARY, MOST_SLOTS, SLICE, TOKEN_BYTES, NgramIndex

DEFAULT_MEMORY = 2**25  # bytes, for 800,000 tokens

# A salt's answers fill a list of segments, each as large as all before it together. Eviction drops a whole segment.
_SMALLEST_SEGMENT = 512  # tokens, so that a salt with one answer takes little memory
_FEWEST_SEGMENTS = 8  # in the whole memory, so that dropping one leaves most answers
_MOST_SEGMENTS = 16  # of one salt, since a search visits them all
_SEGMENT_BYTES = 2**12  # for a segment's objects and its salt
_EVICTION_WORK = 16  # Dropping a segment counts as much as indexing this many tokens.


@dataclass
class _Tenant:
    salts: dict[str, list[NgramIndex]] = field(default_factory=dict)  # A salt's newest segment comes first.
    # The salt of each segment. The one that was written to longest ago comes first.
    by_age: OrderedDict[NgramIndex, str] = field(default_factory=OrderedDict)
    size: int = 0


class AnswerStore:
    """When it is full, it evicts from the tenant that holds the most. So one within an equal share loses nothing."""

    def __init__(self, memory: int) -> None:
        self.size = 0  # in bytes, with the room that its segments have left
        self._memory = memory
        self._largest_segment = min(MOST_SLOTS, (memory // _FEWEST_SEGMENTS - _SEGMENT_BYTES) // TOKEN_BYTES)
        self._tenants: dict[str, _Tenant] = {}

    def segments(self, tenant: str, salt: str) -> Sequence[NgramIndex]:
        """The indexes of the salt's answers, the newest first."""
        owner = self._tenants.get(tenant)
        return owner.salts.get(salt, ()) if owner else ()

    def add(self, tenant: str, salt: str, tokens: Sequence[int]) -> Iterator[int]:
        """Store an answer in short steps, which each yield their work in tokens. Finish one before the next."""
        if self._largest_segment <= 0:
            return
        opening: tuple[int, ...] = (BOUNDARY,)
        start = 0
        while start < len(tokens):
            segments = self.segments(tenant, salt)
            if not segments or len(segments[0]) >= segments[0].slots:
                yield from self._add_segment(tenant, salt)
                if not (segments := self.segments(tenant, salt)):
                    return  # So many tenants share the memory that this one's share holds no segment.
            count = min(SLICE, segments[0].slots - len(segments[0]) - len(opening), len(tokens) - start)
            segments[0].extend((*opening, *tokens[start : start + count]))
            self._tenants[tenant].by_age.move_to_end(segments[0])
            opening = ()
            start += count
            yield count

    def _add_segment(self, tenant: str, salt: str) -> Iterator[int]:
        owner = self._tenants.setdefault(tenant, _Tenant())
        segments = owner.salts.setdefault(salt, [])
        slots = min(max(sum(each.slots for each in segments), _SMALLEST_SEGMENT), self._largest_segment)
        segments.insert(0, NgramIndex(slots))
        owner.by_age[segments[0]] = salt
        self._count(owner, _bytes(segments[0]))
        if len(segments) > _MOST_SEGMENTS:
            self._drop_oldest(tenant, salt)
        while self.size > self._memory:
            largest = max(self._tenants, key=lambda each: self._tenants[each].size)
            self._drop_oldest(largest, next(iter(self._tenants[largest].by_age.values())))
            yield _EVICTION_WORK

    def _drop_oldest(self, tenant: str, salt: str) -> None:
        owner = self._tenants[tenant]
        segment = owner.salts[salt].pop()
        del owner.by_age[segment]
        self._count(owner, -_bytes(segment))
        if not owner.salts[salt]:
            del owner.salts[salt]
        if not owner.salts:
            del self._tenants[tenant]

    def _count(self, owner: _Tenant, size: int) -> None:
        owner.size += size
        self.size += size


def _bytes(segment: NgramIndex) -> int:
    return _SEGMENT_BYTES + TOKEN_BYTES * segment.slots
