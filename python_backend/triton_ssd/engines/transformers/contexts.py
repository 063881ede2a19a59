"""What each sequence can go back to, and the closed sequences that are kept for their next turn.

A pass starts from the latest snapshot that still agrees with its text, or from nothing. So the logits never depend on
which snapshots exist, and any of them may be dropped to stay within the memory.
"""

import copy
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakSet

from triton_ssd.engines.local.decoder import RERENDERED_TOKENS
from triton_ssd.engines.transformers.snapshots import Kv, Snapshot
from triton_ssd.speculation.paths import Tokens, shared_length

_LEAST_REUSED = 16  # Fewer tokens than this take hardly longer to compute than the pass that follows them.
_MOST_KEPT = 256  # A new prompt is compared with each closed sequence, so their number is bounded.
# Closed sequences beyond the latest take at most this share of the memory. Transformers' passes copy KV and hold
# attention scores, which nothing else leaves room for.
_KEPT_SHARE = 0.5
_NO_KV = Kv({}, 0)


class Key(NamedTuple):
    salt: str
    least_length: int  # It decides by which frequencies `longrope` rotates the keys.


class CachedContext:
    """A context holds a single line of tokens: the first `stored` of tokens + `ahead`."""

    def __init__(self, store: "Store", tokens: Tokens, key: Key) -> None:
        self.tokens, self.key, self._store = list(tokens), key, store
        self.stops: tuple[int, ...] = ()  # the lengths at which to save a snapshot for other sequences
        self.prompt_length = 0
        self._clear()

    def _clear(self) -> None:
        self.stored = 0
        self.ahead: Tokens = ()
        self.kv = _NO_KV
        self.recent: list[Snapshot] = []  # for its own next passes, the shortest first
        self.saved: list[Snapshot] = []  # at its stops, and at those of the sequence that it went on from
        self.is_spoiled = False  # A pass gave a NaN, which may have reached the KV of committed tokens.

    def commit(self, tokens: Tokens) -> None:
        agreed = shared_length(self.ahead, tokens)
        if agreed < len(tokens):
            self.roll_back(len(self.tokens) + agreed)
        self.ahead = self.ahead[len(tokens) :]
        self.tokens += tokens
        self._drop_passed()

    def reuse(self, upcoming: Tokens) -> int:
        if self.tokens:
            return 0
        shared = self._store.shared_lengths(self, upcoming)
        lengths = {other: other.resumable(length) for other, length in shared.items()}
        source = max(lengths, key=lengths.__getitem__, default=None)
        if source and lengths[source] >= _LEAST_REUSED:
            self._go_on_from(source, lengths[source])
        # Where two prompts part, as after a system prompt, a third is likely to part too.
        parting = max(shared.values(), default=0)
        self.prompt_length = self.prompt_length or len(upcoming) + 1
        before_end = self.prompt_length - RERENDERED_TOKENS
        self.stops = (before_end,) if before_end >= _LEAST_REUSED else ()
        if self.stored + _LEAST_REUSED <= parting < before_end:
            self.stops += (parting,)
        return self.stored

    def prune(self) -> None:
        self.roll_back(len(self.tokens))

    def close(self) -> None:
        self.prune()
        self.shrink()
        closed = copy.copy(self)
        closed.tokens = self.tokens[: self.stored]
        self._clear()
        is_intact = not closed.is_spoiled and closed.kv is not _NO_KV  # A pass that broke off has lost the KV.
        if is_intact and closed.resumable(closed.stored) >= _LEAST_REUSED:
            self._store.keep(closed)

    def roll_back(self, length: int) -> None:
        if length < self.stored:
            self.recent, self.saved = _up_to(self.recent, length), _up_to(self.saved, length)
            self.stored = length
            self.ahead = self.ahead[: max(0, length - len(self.tokens))]

    def resumable(self, length: int) -> int:
        """The greatest length up to that one, from which a pass can start."""
        return max((min(each.last, length) for each in self.snapshots if each.first <= length), default=0)

    def cache_at(self, length: int) -> Any:
        return self._snapshot_at(length).resume(self.kv, length)

    def give_up_kv(self) -> None:
        """Hold no KV during a pass, so that the pass frees each layer's old KV as it makes the new."""
        self.kv = _NO_KV

    def add(self, kv: Kv, snapshot: Snapshot) -> None:
        self.kv, self.stored = kv, snapshot.last
        self.recent.append(snapshot)
        if snapshot.size and snapshot.last in self.stops:
            # The first is the likeliest to be a system prompt's. The last two serve this turn and the one before.
            first, *later = [*self.saved, snapshot.only_at(snapshot.last)]
            self.saved = [first, *later[-2:]]
        self._drop_passed()

    def shrink(self) -> None:
        """Keep only one of the recent snapshots. The next pass then takes the accepted tokens once more."""
        length = self.resumable(len(self.tokens))
        self.recent = [self._snapshot_at(length).only_at(length)] if length else []

    def continues(self, earlier: "CachedContext") -> bool:
        if self.key != earlier.key or self.prompt_length <= earlier.prompt_length + RERENDERED_TOKENS:
            return False
        length = max(_LEAST_REUSED, earlier.prompt_length - RERENDERED_TOKENS)
        return self.tokens[:length] == earlier.tokens[:length]

    @property
    def snapshots(self) -> list[Snapshot]:
        return self.saved + self.recent

    def _snapshot_at(self, length: int) -> Snapshot:
        return next(each for each in self.snapshots if each.first <= length <= each.last)

    def _go_on_from(self, source: "CachedContext", length: int) -> None:
        self.tokens, self.stored, self.kv = source.tokens[:length], length, source.kv
        self.recent = _up_to([source._snapshot_at(length).only_at(length)], length)
        self.saved = _up_to(source.saved, length)

    def _drop_passed(self) -> None:
        """No pass needs to start earlier than at the text's last token."""
        needed = len(self.tokens) - 1
        while len(self.recent) > 1 and self.recent[1].first <= needed:
            del self.recent[0]
        if self.recent and self.recent[0].last <= needed:
            self.recent[0] = self.recent[0].only_at(self.recent[0].last)


class Store:
    """Keeps all contexts of a model within its memory, which it measures on the tensors themselves."""

    def __init__(self, size: int, tokens: int) -> None:
        self._size, self._tokens = size, tokens
        self._contexts: WeakSet[CachedContext] = WeakSet()
        self.kept: list[CachedContext] = []  # the oldest first

    def open(self, tokens: Tokens, key: Key) -> CachedContext:
        self._contexts.add(context := CachedContext(self, tokens, key))
        return context

    @property
    def running(self) -> list[CachedContext]:
        return [context for context in self._contexts if context.stored]

    @property
    def nbytes(self) -> int:
        return _size(self.running + self.kept)

    def shared_lengths(self, context: CachedContext, tokens: Tokens) -> dict[CachedContext, int]:
        others = (each for each in self.running + self.kept if each.key == context.key and not each.is_spoiled)
        return {other: min(other.stored, shared_length(tuple(other.tokens), tokens)) for other in others}

    def keep(self, closed: CachedContext) -> None:
        others = [each for each in self.kept if not closed.continues(each)]
        self.kept = [*others, closed][-_MOST_KEPT:]
        while len(self.kept) > 1 and _size(self.kept) > _KEPT_SHARE * self._size:
            del self.kept[0]
        self.evict()

    def evict(self, room: int = 0) -> None:
        """Drop closed sequences until so many bytes are free, or none is left."""
        while self.kept and (self.nbytes + room > self._size or self._stored_tokens > self._tokens):
            del self.kept[0]

    def fit(self) -> None:
        """Free memory until all fits: closed sequences first, then recent snapshots, and last the saved ones."""
        self.evict()
        if self.nbytes <= self._size:
            return
        for context in sorted(self.running, key=lambda each: -_size([each])):
            if self.nbytes > self._size:
                context.shrink()
        for context in self.running:
            while context.saved and self.nbytes > self._size:
                del context.saved[0]

    @property
    def _stored_tokens(self) -> int:
        return sum(context.stored for context in self.running + self.kept)


def _up_to(snapshots: list[Snapshot], length: int) -> list[Snapshot]:
    return [replace(each, last=min(each.last, length)) for each in snapshots if each.first <= length]


def _size(contexts: list[CachedContext]) -> int:
    """Their bytes. What several of them share counts once."""
    snapshots = {id(each.cache): each.size for context in contexts for each in context.snapshots}
    return sum(snapshots.values()) + sum(kv.size for kv in {context.kv for context in contexts})
