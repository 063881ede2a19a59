"""What an engine is asked to hold, and the stores that this takes for a model. `native/layers.py` has the terms."""

from dataclasses import dataclass
from typing import NamedTuple

from triton_ssd.engines.native.sizes import StoreSizes
from triton_ssd.speculation.messages import MAX_LOOKAHEAD

# A running sequence saves one state or window at its latest page, and a prompt saves about this many.
_PROMPT_SAVES = 4
_TOKENS_PER_SAVE = 8192  # A larger store keeps more prefixes, and each needs a point to resume from.


@dataclass(frozen=True)
class Capacity:
    """The most that an engine will be asked to hold."""

    context: int  # tokens in one sequence
    sequences: int
    kv_tokens: int  # in all sequences together, with their proposals and branches
    prefill_chunk: int | None = None  # the most tokens of prompts to prefill in one call; None: any number
    lookahead: int = MAX_LOOKAHEAD  # Only trtllm fixes this, and the next two, when it loads.
    branches: int = 8  # of all sequences together
    memory_share: float = 1.0  # of what the weights leave free on a GPU that both models use
    branch_tokens: int = 0  # of a draft's `kv_tokens`: those for its trees
    recent_tokens: int | None = None  # the most places, where memory is short; None: as many as are of use


class StoreCosts(NamedTuple):
    """A model's `Footprint` in bytes."""

    token: int
    recent: int = 0
    reach: int = 0
    state: int = 0
    places_every_token: bool = False  # One pass may take any number of tokens, so the places are as many as the slots.

    @property
    def is_by_token(self) -> bool:
        """Whether a sequence takes the same for each token, and nothing else."""
        return not (self.recent or self.state)

    def sequence_places(self, lookahead: int) -> int:
        """For the tokens within reach, the round before, which the next pass replays, and the round in that pass."""
        return self.reach + 1 + 2 * (lookahead + 1)

    def sizes(self, capacity: Capacity) -> StoreSizes:
        if self.is_by_token:
            return StoreSizes(capacity.kv_tokens)
        all_prompts = capacity.sequences * min(capacity.context, capacity.kv_tokens)
        reserve = min(capacity.prefill_chunk or capacity.context, all_prompts)
        saved = capacity.sequences + _PROMPT_SAVES + capacity.kv_tokens // _TOKENS_PER_SAVE
        return StoreSizes(
            slots=capacity.kv_tokens + reserve,
            recent=self._places(capacity, saved) + reserve if self.recent else 0,
            states=capacity.sequences + saved if self.state else 0,
            reserve=reserve,
            sequences=capacity.sequences if self.state else 0,
        )

    def bytes(self, capacity: Capacity) -> int:
        sizes = self.sizes(capacity)
        return sizes.slots * self.token + sizes.recent * self.recent + sizes.states * self.state

    def _places(self, capacity: Capacity, saved: int) -> int:
        """They always hold one sequence, however long, that the slots hold."""
        if self.places_every_token or capacity.prefill_chunk is None:
            return capacity.kv_tokens
        running = capacity.sequences * self.sequence_places(capacity.lookahead)
        useful = running + max(capacity.branches, capacity.branch_tokens) + saved * self.reach
        granted = min(useful, capacity.recent_tokens or useful)
        least = self.sequence_places(MAX_LOOKAHEAD) + capacity.branch_tokens
        return min(capacity.kv_tokens, max(granted, least))
