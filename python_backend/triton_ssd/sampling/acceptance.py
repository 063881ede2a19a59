"""Acceptance under either rule: a drafted token stands if the target picks it too. `rules.py` has how they pick."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Draw(NamedTuple):
    """A token that the draft drew under the rejection rule, and the whole distribution that it drew from.

    The target's pick at that position leans towards the token, and is exact only on average over the draws. So
    nothing may drop a draw for its token, or for a later one: a proposal that is cut keeps the draw at the cut.
    """

    token: int
    chances: dict[int, float]

    @property
    def plausible(self) -> bool:
        """Nobody can check that the token really came from these chances."""
        values = self.chances.values()
        return self.token in self.chances and min(values) > 0 and math.isclose(sum(values), 1)


Draws = tuple[Draw, ...]


def accept(proposal: Sequence[int], pick: Callable[[int], int | None]) -> tuple[int, int] | None:
    """The accepted count and the bonus token, or None if the text reaches an unusable row.

    `pick(i)` is the target's token after proposal[:i], or None if that row is unusable.
    """
    accepted = 0
    while (token := pick(accepted)) is not None:
        if accepted == len(proposal) or token != proposal[accepted]:
            return accepted, token
        accepted += 1
    if accepted:  # The tokens before that row are good, and one of them may end the request.
        return accepted - 1, proposal[accepted - 1]
    return None


def untried(draws: Draws, settled: Sequence[int]) -> Draws:
    """The draws that a round stopped short of without a rejection, as at a NaN. The next round must go on with them."""
    stood = all(draw.token == token for draw, token in zip(draws, settled, strict=False))
    return draws[len(settled) :] if stood else ()
