"""How one sequence gets its proposal in one round."""

import math
from typing import NamedTuple

from triton_ssd.speculation.fallback import FALLBACKS, Fallback
from triton_ssd.speculation.messages import Mode, Proposal, SequenceId, Stem, Tokens
from triton_ssd.speculation.ngram import LONGEST_MATCH
from triton_ssd.speculation.spread import Spread

_MAX_CANDIDATES = 16


class Tactic(NamedTuple):
    """The controls, with nothing left open and nothing `auto`."""

    mode: Mode = Mode.AR
    lookahead: int = 0  # for the draft
    confidence: float = 0.0
    branches: int = 0
    spread: Spread = Spread.BEST_FIRST
    fallback: Fallback = Fallback.REDRAFT
    copy_lengths: tuple[int, ...] = (0,) * (LONGEST_MATCH + 1)  # [n]: how many tokens to copy after a match of n

    @property
    def redraft_lookahead(self) -> int:
        """After a miss: the tokens to ask of the draft, and to wait for."""
        return math.ceil(self.lookahead * FALLBACKS[self.fallback].redrafted)

    @property
    def copy_lookahead(self) -> int:
        """After a miss with no redraft: the tokens to copy from an n-gram match."""
        return math.ceil(self.lookahead * FALLBACKS[self.fallback].copied)

    @property
    def top_n(self) -> int:
        """The candidates to ask for at each position. An adaptive lookahead needs only the best."""
        return min(4 + self.branches // 4, _MAX_CANDIDATES) if self.mode == Mode.SSD else int(self.confidence > 0)

    def stem(self, sequence: SequenceId, tokens: Tokens, lookahead: int) -> Stem:
        """Asks for a proposal after `tokens`. In `ssd`, an extra step ranks the bonus token after full acceptance."""
        return Stem(sequence, tokens, lookahead + (self.mode == Mode.SSD), self.top_n, self.confidence)

    def trim(self, drafted: Proposal, lookahead: int) -> Proposal:
        """The proposal, from the draft's answer to such a stem.

        The step at which the draft grew unsure is paid for: `ssd` uses it as the extra step, and `sd` as a token.
        """
        steps = min(len(drafted.tokens), drafted.sure(self.confidence) + 1)
        return drafted.cut(min(lookahead, max(0, steps - (self.mode == Mode.SSD))))

    def __str__(self) -> str:
        parts = [str(self.mode)]
        if self.lookahead:
            adaptive = f" at confidence {self.confidence:.2g}" if self.confidence else ""
            parts.append(f"lookahead {self.lookahead}{adaptive}")
        if self.branches:
            parts += [f"{self.branches} branches", f"fallback {self.fallback}"]
        if matches := [length for length, tokens in enumerate(self.copy_lengths) if tokens]:
            parts.append(f"n-gram matches from {matches[0]} tokens")
        return ", ".join(parts)
