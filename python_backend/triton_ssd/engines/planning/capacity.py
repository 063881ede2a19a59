"""What an engine is asked to hold, and the stores that this takes for a model. `native/layers.py` has the terms."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from triton_ssd.speculation.messages import sequence_places
from triton_ssd.speculation.paths import MAX_LOOKAHEAD

_PROMPT_SNAPSHOTS = 4  # about as many as one prompt leaves
# A larger store keeps more prefixes, which need snapshots. Those get this share of what the tokens cost, on top.
_SNAPSHOT_SHARE = 0.25
# Tokens beyond one context are there for other requests and for prefixes. A conversation resumes only from a window,
# which may be most of it, so sliding layers also get places for this share of those tokens.
_WINDOW_SHARE = 0.5


@dataclass(frozen=True)
class Capacity:
    """The most that an engine will be asked to hold."""

    context: int  # tokens in one sequence
    sequences: int
    kv_tokens: int  # in all sequences together, with their proposals and branches
    prefill_chunk: int | None = None  # the most tokens of prompts to prefill in one call; None: any number
    lookahead: int = MAX_LOOKAHEAD  # Only an engine with its own loop fixes this, and the next two, when it loads.
    branches: int = 8  # the nodes in a draft step, of all sequences together
    memory_share: float = 1.0  # its share of what the weights leave free on a GPU that both models use
    branch_tokens: int = 0  # the part of a draft's `kv_tokens` that is for its trees
    recent_tokens: int | None = None  # a cap on the sliding layers' places, which still hold one sequence
    further_tokens: int = 0  # the part of `kv_tokens` beyond the target's one context
    takes_the_rest: bool = False  # Its GPUs are its alone, so an engine that measures them may cache more.
    is_tight: bool = False  # One context fits only without the usual reserve of free memory.

    def larger_by(self, tokens: int) -> Self:
        recent = None if self.recent_tokens is None else self.recent_tokens + tokens
        further = self.further_tokens + tokens
        return replace(self, kv_tokens=self.kv_tokens + tokens, recent_tokens=recent, further_tokens=further)


class StoreSizes(NamedTuple):
    slots: int  # for the mixers' values of every token
    recent: int = 0  # places for their recent values. 0 if no mixer has any.
    states: int = 0  # Each open sequence has one, and the rest are saved ones. 0 if no mixer has a state.
    reserve: int = 0  # So many of the slots, and of the places, are only for a pass's chunk of prompts.
    sequences: int = 0  # the most that may be open, which leaves states to save. 0: one for each state, if any.


class StoreCosts(NamedTuple):
    """A model's `Footprint` in bytes."""

    token: int
    recent: int = 0
    lookback: int = 0
    state: int = 0
    places_every_token: bool = False  # One pass may take any number of tokens, so the places are as many as the slots.

    @property
    def is_by_token(self) -> bool:
        """Whether a sequence takes the same for each token, and nothing else."""
        return not (self.recent or self.state)

    def sizes(self, capacity: Capacity) -> StoreSizes:
        if self.is_by_token:
            return StoreSizes(capacity.kv_tokens)
        all_prompts = capacity.sequences * min(capacity.context, capacity.kv_tokens)
        reserve = min(capacity.prefill_chunk or capacity.context, all_prompts)
        snapshots = self._snapshots(capacity)
        return StoreSizes(
            slots=capacity.kv_tokens + reserve,
            recent=self._places(capacity, snapshots) + reserve if self.recent else 0,
            states=capacity.sequences + snapshots if self.state else 0,
            reserve=reserve,
            sequences=capacity.sequences if self.state else 0,
        )

    def bytes(self, capacity: Capacity) -> int:
        sizes = self.sizes(capacity)
        return sizes.slots * self.token + sizes.recent * self.recent + sizes.states * self.state

    def _snapshots(self, capacity: Capacity) -> int:
        """Counts those of cached prefixes, and with recurrent layers one at each running sequence's latest page."""
        spare_bytes = int(_SNAPSHOT_SHARE * capacity.kv_tokens * (self.token or self.recent))
        of_prefixes = _PROMPT_SNAPSHOTS + spare_bytes // (self.state + self.lookback * self.recent or 1)
        return of_prefixes + (capacity.sequences if self.state else 0)

    def _places(self, capacity: Capacity, snapshots: int) -> int:
        """Counts the sliding layers' places. They always suffice for any one sequence that the slots hold."""
        if self.places_every_token or capacity.prefill_chunk is None:
            return capacity.kv_tokens
        running = capacity.sequences * sequence_places(self.lookback, capacity.lookahead)
        kept = snapshots * self.lookback + (0 if self.state else int(_WINDOW_SHARE * capacity.further_tokens))
        useful = running + max(capacity.branches, capacity.branch_tokens) + kept
        granted = min(useful, capacity.recent_tokens or useful)
        least = sequence_places(self.lookback, MAX_LOOKAHEAD) + capacity.branch_tokens
        return min(capacity.kv_tokens, max(granted, least))
