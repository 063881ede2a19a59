"""Acceptance under either rule: a drafted token stands if the target picks it too. `rules.py` has how they pick."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

CHILDREN = 8
LEAST_CANDIDATE = 0.001  # A candidate with a lower probability is hardly ever picked.
Candidates = dict[int, float]  # It has the draft's pick and then the next likeliest, each with its probability.


class Draw(NamedTuple):
    """A token that the draft drew under the rejection rule, and the whole distribution that it drew from.

    The target's pick at that position leans towards the token, and is exact only on average over the draws. So
    nothing may drop a draw for its token, or for a later one: a proposal comes with the draw at its end too.
    """

    token: int
    probs: dict[int, float]

    @property
    def plausible(self) -> bool:
        """Nobody can check that the token really came from this distribution."""
        values = self.probs.values()
        return self.token in self.probs and min(values) > 0 and math.isclose(sum(values), 1)


Draws = tuple[Draw | None, ...]  # along a chain, from its root


class Expansion(NamedTuple):
    """What the draft says at one node of a tree."""

    candidates: Candidates
    draw: Draw | None = None
    forced: bool = False  # The request allows only the first candidate here, so no model had to run on the node.

    @property
    def plausible(self) -> bool:
        """Any candidates will do, as the target checks them. Scores rely on the rest, and lookup on a forced id."""
        candidates, draw = self.candidates, self.draw
        sound = 0 < sum(candidates.values()) < 1.01 and min(candidates.values()) >= 0
        if self.forced and not all(0 <= token < 2**31 for token in candidates):
            return False
        return sound and (not draw or (draw.plausible and draw.token == next(iter(candidates))))


def accept(paths: Sequence[tuple[int, ...]], pick: Callable[[tuple[int, ...]], int | None]) -> tuple[int, ...]:
    """The target's tokens, up to and with the first that leaves all the drafted paths.

    `pick` gives its token after a path, or None if that row is unusable. The tokens before such a row are good, and
    one of them may end the request.
    """
    tokens: tuple[int, ...] = ()
    while (token := pick(tokens)) is not None:
        tokens += (token,)
        if not (paths := [path for path in paths if path[: len(tokens)] == tokens]):
            break
    return tokens
