"""The controls as bounds. This is the one place where what a user has set decides what a round may do."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from triton_ssd.speculation.config import BY_RANK, WAITS, Eviction, Fallback, Mode, ProposalShape, SpeculationConfig
from triton_ssd.speculation.lookup.source import SHORTEST_BESIDE_DRAFT, SHORTEST_MATCH
from triton_ssd.speculation.paths import MAX_BRANCHES, Bounds
from triton_ssd.speculation.tree import Tree

# Nodes with lower scores do not pay for the host's work on them. The figures are from a modelled clock, which does not
# charge that work.
_LEAST_PROPOSED = 0.01  # A third of this gains 1%, and three times as much loses 3%.
_LEAST_EXPANDED = 0.001  # Four times as much changes nothing.

_REDRAFT_STEPS = 5  # Without a lookahead, a fallback goes by this one, which is the textbook's.
_LOOKUP_ONLY = Fallback.NGRAM, Fallback.AR  # After a miss, these propose nothing of the draft's.


class Limits(NamedTuple):
    """What one sequence may do in one round."""

    mode: Mode  # never `auto`
    proposal: Bounds  # the nodes that may be proposed
    free_rows: bool  # whether all of them get a row, even those that do not pay

    least_wait: int  # the draft steps that the target waits for, even if they do not pay
    most_wait: int  # the most draft steps that it may wait for
    wait: Bounds  # the nodes that those steps may expand

    drafts_ahead: bool  # whether the draft grows the tree during the verification
    draft_prefills: bool  # whether it prefills the prompt during the target's prefill
    ahead: Bounds  # the nodes that it may expand meanwhile

    width: int  # This and the next two are as in `Frontier`.
    age: int
    fast_forward: bool
    shortest_match: int  # the shortest match that lookup uses. 0 turns lookup off.


@dataclass
class Controls:
    """A request's controls, with what its server and its sampling allow."""

    config: SpeculationConfig
    lookahead: int  # the depth of proposal that KV is reserved for
    max_depth: int  # the greatest depth that the target can verify
    eviction: Eviction
    end_tokens: frozenset[int]
    rejects: bool  # whether the request samples under the rejection rule

    @property
    def guesses(self) -> bool:
        """Where the controls ask for an algorithm from the literature, it runs without guesses."""
        config = self.config
        published = config.classical or config.spread in BY_RANK or self.rejects or config.fallback in _LOOKUP_ONLY
        return config.guesses is not False and not published

    def limits(self, mode: Mode, tree: Tree, misses: int, room: int, decoding: bool, verifies_trees: bool) -> Limits:
        """The limits for a sequence that has had `misses` misses in a row, and may still draft `room` tokens."""
        config = self.config
        forced = len(tree.forced)
        missed = not tree.hit
        lookahead = self._deepest(forced)
        depth = min(lookahead, room) if decoding else 0  # A prefill has no proposal, so it waits for no draft.
        least_score = max(config.confidence or 0, 0 if config.classical else _LEAST_PROPOSED)
        chain = config.proposal == ProposalShape.CHAIN or self.rejects or not verifies_trees
        proposal = Bounds(depth, least_score, self.end_tokens, chain)

        least_wait, most_wait = self._waits(mode, missed, levels=max(0, depth - forced))
        deepest_expanded = forced + most_wait - 1  # Its children are the deepest nodes that the wait can add.

        # During the verification, the draft may go past this proposal and its bonus token, to the end of the next.
        ahead = Bounds(min(lookahead + 1 + self.lookahead, room - 1), _LEAST_EXPANDED, self.end_tokens)
        uses_draft = mode != Mode.AR and ahead.depth >= 0
        return Limits(
            mode=mode,
            proposal=proposal,
            free_rows=config.classical,
            least_wait=least_wait,
            most_wait=most_wait,
            wait=proposal._replace(depth=deepest_expanded),
            drafts_ahead=uses_draft and mode == Mode.SSD and (decoding or missed),
            draft_prefills=uses_draft and not decoding,
            ahead=ahead,
            width=config.branches or MAX_BRANCHES,
            age=misses if self.eviction == Eviction.LRU else 0,
            fast_forward=config.fast_forwards,
            shortest_match=self._shortest_match(mode, after_miss=mode == Mode.SSD and decoding and missed),
        )

    def _deepest(self, forced: int) -> int:
        """The greatest depth of a proposed node. Nodes beyond the lookahead get only KV that is free."""
        if self.config.classical or not self.lookahead:
            return self.lookahead
        if self.config.lookahead is None and self.config.spread not in BY_RANK:  # By rank, scores may hardly fall.
            return max(self.lookahead, self.max_depth)
        return max(self.lookahead, min(self.lookahead + forced, self.max_depth))  # Each forced token adds a level.

    def _waits(self, mode: Mode, missed: bool, levels: int) -> tuple[int, int]:
        """The least and the most steps that the target waits for, if the proposal may get `levels` deeper."""
        config = self.config
        if mode == Mode.AR or (mode == Mode.SSD and not missed):
            return 0, 0
        if mode == Mode.SSD and config.fallback in WAITS:
            steps = min(math.ceil(WAITS[config.fallback] * (config.lookahead or _REDRAFT_STEPS)), levels)
            return steps, steps
        if config.classical:
            return levels, levels
        if config.mode == Mode.SD and missed:  # A user who sets `sd` wants the draft to take its turn.
            return min(1, levels), levels
        return 0, levels

    def _shortest_match(self, mode: Mode, after_miss: bool) -> int:
        long_match = self.config.long_match
        if after_miss and self.config.fallback == Fallback.NGRAM:
            return SHORTEST_MATCH
        if after_miss and self.config.fallback == Fallback.AR:
            return long_match or 0
        if long_match is None:
            return SHORTEST_MATCH if mode == Mode.AR else SHORTEST_BESIDE_DRAFT
        return long_match
