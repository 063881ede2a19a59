"""The speculation cache: branches, filed under the outcome that each was drafted for."""

from enum import StrEnum
from itertools import count
from typing import NamedTuple

from triton_ssd.speculation.messages import Proposal, SequenceId
from triton_ssd.speculation.prediction import Guess

DEFAULT_CAPACITY = 64


class Eviction(StrEnum):
    """Which branches give way when the sequences want more than the cache holds."""

    PROBABILITY = "probability"  # the least likely ones, whoever they belong to
    LRU = "lru"  # those of the sequence that has gone longest without a hit


class CacheKey(NamedTuple):
    sequence: SequenceId
    round: int
    accepted: int
    bonus: int


class SpeculationCache:
    """Holds branches for one round: once the outcomes are known, the rest have lost."""

    def __init__(self, capacity: int, eviction: Eviction) -> None:
        self._capacity, self._eviction = capacity, eviction
        self._branches: dict[CacheKey, Proposal] = {}
        self._clock = count(1)
        self._used: dict[SequenceId, int] = {}  # when each sequence last hit, or else first asked for room

    def __len__(self) -> int:
        return len(self._branches)

    def admit(self, guesses: list[Guess]) -> list[Guess]:
        """The guesses that get room. Evicting now saves drafting a branch that would not stay."""
        self._used = {guess.sequence: self._used.get(guess.sequence) or next(self._clock) for guess in guesses}
        ranked = sorted(guesses, reverse=True)
        if self._eviction == Eviction.LRU:
            ranked.sort(key=lambda guess: -self._used[guess.sequence])
        return ranked[: self._capacity]

    def store(self, key: CacheKey, branch: Proposal) -> None:
        if branch.tokens:  # The draft gave up on an empty one, so finding it would be no hit.
            self._branches[key] = branch

    def take(self, key: CacheKey) -> Proposal | None:
        if key in self._branches:
            self._used[key.sequence] = next(self._clock)
        return self._branches.pop(key, None)

    def clear(self) -> None:
        self._branches.clear()
