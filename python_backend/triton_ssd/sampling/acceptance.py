"""What the draft says at a node, and which drafted tokens the target accepts: those that it picks too.

`rules.py` has how the two pick. This file needs no tensor library, so that the orchestrator can import it.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

CHILDREN = 8  # the most candidates at a node
LEAST_CANDIDATE = 0.001  # A candidate with a lower probability is hardly ever picked.
Candidates = dict[int, float]  # the draft's pick and then the next likeliest tokens, with their probabilities


class Draw(NamedTuple):
    """A token that the draft drew under the rejection rule, and the whole distribution that it drew from.

    The target's pick at that position leans towards the token, and is exact only on average over the draws. So
    nothing may drop a draw for its token, or for a later one: a proposal comes with the draw at its end too. That
    holds where a chain is cut at an end token, an unknown id or a low score, and where a round ends early.
    """

    token: int
    probs: dict[int, float]

    @property
    def plausible(self) -> bool:
        """Whether `probs` is a distribution with the token in it. Nobody can check that it was drawn from it."""
        values = self.probs.values()
        return self.token in self.probs and min(values) > 0 and math.isclose(sum(values), 1)


Draws = tuple[Draw | None, ...]  # along a chain, from its root


class Expansion(NamedTuple):
    """What the draft says at one node of a tree."""

    candidates: Candidates
    draw: Draw | None = None
    forced: bool = False  # The request allows only the first candidate here, so no model had to run on the node.

    @property
    def token(self) -> int:
        return next(iter(self.candidates))

    @property
    def plausible(self) -> bool:
        """Whether the orchestrator can work with it. The tokens may be wrong, since the target checks them."""
        probabilities = self.candidates.values()
        if not (0 < sum(probabilities) < 1.01 and min(probabilities) >= 0):
            return False
        if self.forced and not all(0 <= token < 2**31 for token in self.candidates):  # Lookup indexes them as int32.
            return False
        return not self.draw or (self.draw.plausible and self.draw.token == self.token)


def accept(paths: Sequence[tuple[int, ...]], pick: Callable[[tuple[int, ...]], int | None]) -> tuple[int, ...]:
    """The target's tokens, up to and with the first that leaves all the drafted paths.

    `pick` gives its token after a path, or None if that row is unusable. The tokens before such a row are good, and
    one of them may end the request.
    """
    tokens: tuple[int, ...] = ()
    while (token := pick(tokens)) is not None:
        tokens += (token,)
        paths = [path for path in paths if path[: len(tokens)] == tokens]
        if not paths:
            break
    return tokens
