"""An index of a text's n-grams, in which a search takes the same time however long the text is.

It has hash chains, as LZ77 compressors do. They are flat arrays, which are never rehashed, which the garbage collector
does not read, and which are freed at once. So no step takes a time that grows with the text.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence

LONGEST_MATCH = 16
# The lengths of the indexed n-grams. On the dialogues of `benchmarks/rounds`, (4, 1) gives 2% fewer tokens a round.
ORDERS = (8, 4, 2, 1)
SLICE = 512  # the most tokens that are indexed at a time, which takes 0.6 ms on a Zen 3
MOST_SLOTS = 2**16  # A larger index would take over a millisecond to allocate.
TOKEN_BYTES = 40  # of an index with a slot for each token: nine numbers, and the room that a growing array keeps
BOUNDARY = -1  # It stands before each text, so a text's start matches another's.

# Neither padding matches any token, or the other.
_INDEX_PADDING = -2
_CONTEXT_PADDING = -3
_TOKEN_BITS = 8 * array("i").itemsize


class Context:
    """The last tokens of a text, ready for searches in several indexes."""

    def __init__(self, tokens: Sequence[int]) -> None:
        last = (_CONTEXT_PADDING,) * LONGEST_MATCH + tuple(tokens[-LONGEST_MATCH:])
        self.last = last[-1]
        self.hashes = {order: hash(last[-order:]) for order in ORDERS}
        self.packed = _packed(array("i", last[-LONGEST_MATCH:]))


class NgramIndex:
    """A *place* lies between two tokens. It is indexed by the n-grams before it, once a token follows it."""

    def __init__(self, slots: int) -> None:
        """It can hold more tokens than `slots`, but a search then misses more of the older ones."""
        self.slots = slots
        self._tokens = array("i", [_INDEX_PADDING]) * LONGEST_MATCH
        # Each order has a chain for each hash. `_latest` has its head, and `_previous` links each place to the next
        # older one. A chain ends in 0.
        self._latest = {order: array("i", [0]) * slots for order in ORDERS}
        self._previous = {order: array("i", [0]) * LONGEST_MATCH for order in ORDERS}

    def __len__(self) -> int:
        return len(self._tokens) - LONGEST_MATCH

    def extend(self, tokens: Iterable[int]) -> None:
        start, slots = len(self._tokens), self.slots
        self._tokens.extend(tokens)
        for order in ORDERS:
            latest, link = self._latest[order], self._previous[order].append
            for place, hashed in enumerate(self._hashes(order, start), start):
                slot = hashed % slots
                link(latest[slot])
                latest[slot] = place

    def fill(self, tokens: Sequence[int], start: int = 0, end: int | None = None) -> Iterator[int]:
        """Extend it by that part of the tokens, a slice at a time. Each step yields its number of tokens."""
        end = len(tokens) if end is None else end
        for first in range(start, end, SLICE):
            self.extend(part := tokens[first : min(first + SLICE, end)])
            yield len(part)

    def truncate(self, length: int) -> None:
        start = LONGEST_MATCH + length
        for order in ORDERS:
            for hashed in reversed(list(self._hashes(order, start))):
                self._latest[order][hashed % self.slots] = self._previous[order].pop()
        del self._tokens[start:]

    def places(self, context: Context, order: int, most: int) -> Iterator[int]:
        """The places after the context's last `order` tokens, the latest first. Some may be hash collisions."""
        place, previous = self._latest[order][context.hashes[order] % self.slots], self._previous[order]
        while place and most:
            yield place
            place, most = previous[place], most - 1

    def places_within(self, context: Context, start: int, end: int) -> Iterator[int]:
        """The places from `start` to `end` that follow the context's last token, the earliest first."""
        start, end = max(start, LONGEST_MATCH + 1), min(end, len(self._tokens))
        before = self._tokens[start - 1 : end - 1]
        return (place for place, token in enumerate(before, start) if token == context.last)

    def match_length(self, context: Context, place: int) -> int:
        """How many of the context's last tokens stand before the place."""
        difference = context.packed ^ _packed(self._tokens[place - LONGEST_MATCH : place])
        return (LONGEST_MATCH * _TOKEN_BITS - difference.bit_length()) // _TOKEN_BITS

    def following(self, place: int, count: int) -> tuple[int, ...]:
        tokens = tuple(self._tokens[place : place + count])
        return tokens[: tokens.index(BOUNDARY)] if BOUNDARY in tokens else tokens

    def _hashes(self, order: int, start: int) -> Iterator[int]:
        """The hash of the n-gram before each place from `start` on."""
        tokens = self._tokens[start - order : -1].tolist()
        return map(hash, zip(*(tokens[offset:] for offset in range(order)), strict=False))


def _packed(tokens: "array[int]") -> int:
    """One number, with the last token in its highest bits, so that one XOR compares them all."""
    return int.from_bytes(tokens, "little")
