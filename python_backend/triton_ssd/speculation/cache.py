"""The speculation cache: branches, filed under the outcome that each was drafted for."""

from typing import NamedTuple

from triton_ssd.speculation.messages import Proposal, SequenceId


class CacheKey(NamedTuple):
    sequence: SequenceId
    round: int
    accepted: int
    bonus: int


class SpeculationCache:
    """Holds at most the branch budget, for one round: once the outcomes are known, the rest have lost."""

    def __init__(self) -> None:
        self._branches: dict[CacheKey, Proposal] = {}

    def __len__(self) -> int:
        return len(self._branches)

    def store(self, key: CacheKey, branch: Proposal) -> None:
        if branch.tokens:  # The draft gave up on an empty one, so finding it would be no hit.
            self._branches[key] = branch

    def take(self, key: CacheKey) -> Proposal | None:
        return self._branches.pop(key, None)

    def clear(self) -> None:
        self._branches.clear()
