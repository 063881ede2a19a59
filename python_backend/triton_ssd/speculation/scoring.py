"""From the draft's probabilities, and from prompt lookup, to the chance that the target picks a token.

Both are corrected by what the target really picks, whether or not it was proposed.
"""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple, Self

from triton_ssd.sampling.acceptance import CHILDREN, Candidates
from triton_ssd.speculation.lookup import LONGEST_MATCH
from triton_ssd.speculation.messages import Scoring

_LEARNING_RATE = 0.03
_MOST_SAMPLES = 100
_CERTAIN = 0.999  # Scores must fall along a path.
_ZEROS = (0.0,) * CHILDREN
_FIRST_ALONE = tuple(length / (length + 4) for length in range(LONGEST_MATCH + 1))
_FIRST_BESIDE = tuple(length / (length + 24) for length in range(LONGEST_MATCH + 1))


class Calibration(NamedTuple):
    """A draft can be unsure and yet right, as where the target is just as unsure, or sure and wrong."""

    sure: float = 0.995  # how often the draft's pick holds if its probability is 1,
    unsure: float = 0.05  # and if that is 0
    rivals: float = 0.95  # how often another candidate wins, over its probability
    acceptance: float = 0.75  # how often the pick holds on average,
    samples: float = 8  # over so many of the latest picks

    def learn(self, candidates: Candidates, token: int) -> Self:
        """One step down the squared error."""
        pick, probability = next(iter(candidates.items()))
        error = (token == pick) - probability * self.sure - (1 - probability) * self.unsure
        others = sum(candidates.values()) - probability
        return type(self)(
            _nudged(self.sure, error * probability),
            _nudged(self.unsure, error * (1 - probability)),
            _nudged(self.rivals, (token != pick and token in candidates) - self.rivals * others),
            self.acceptance + ((token == pick) * _CERTAIN - self.acceptance) / self.samples,
            min(self.samples + 1, _MOST_SAMPLES),
        )

    def faded(self, share: float) -> Self:
        """So that a draft that was given up is tried again."""
        return type(self)(*(own + share * (hope - own) for own, hope in zip(self, Calibration(), strict=True)))


class MatchRates(NamedTuple):
    """By the length of a match: the share of the chances at a node that goes to the token that it suggests."""

    alone: tuple[float, ...] = _FIRST_ALONE
    beside_draft: tuple[float, ...] = _FIRST_BESIDE

    def mix(self, chances: dict[int, float], suggested: int, length: int) -> dict[int, float]:
        share = (self.beside_draft if chances else self.alone)[length]
        mixed = {token: (1 - share) * chance for token, chance in chances.items()}
        return mixed | {suggested: mixed.get(suggested, 0.0) + share}

    def learn(self, chances: dict[int, float], suggested: int, length: int, token: int) -> Self:
        def taught(shares: tuple[float, ...], drafted: float) -> tuple[float, ...]:
            error = (token == suggested) - drafted - (1 - drafted) * shares[length]
            return *shares[:length], _nudged(shares[length], 2 * error), *shares[length + 1 :]

        beside_draft = taught(self.beside_draft, chances.get(suggested, 0.0)) if chances else self.beside_draft
        return type(self)(self.alone if chances else taught(self.alone, 0.0), beside_draft)


def _nudged(value: float, error: float) -> float:
    return min(max(value + _LEARNING_RATE * error, 0.0), _CERTAIN)


class Spread(StrEnum):
    """What scores a node. The paper's two rules know only its depth, and its rank among its siblings."""

    BEST_FIRST = "best-first"
    GEOMETRIC = "geometric"
    UNIFORM = "uniform"


def best_first(calibration: Calibration) -> Scoring:
    sure, unsure, rivals, *_ = calibration
    return Scoring((unsure, *_ZEROS[1:]), (sure - unsure, *[rivals] * (CHILDREN - 1)))


def geometric(calibration: Calibration) -> Scoring:
    """F rivals miss 1 / (F + 1) of the rejections. Taking the best nodes then gives the paper's Theorem 12."""
    rivals = ((1 - calibration.acceptance) / (rank * (rank + 1)) for rank in range(1, CHILDREN))
    return Scoring((calibration.acceptance, *rivals), _ZEROS)


def uniform(calibration: Calibration) -> Scoring:
    """Depth hardly counts, so every position gets as many rivals."""
    return Scoring((_CERTAIN, *geometric(calibration).offsets[1:]), _ZEROS)


SPREADS: dict[Spread, Callable[[Calibration], Scoring]] = {
    Spread.BEST_FIRST: best_first,
    Spread.GEOMETRIC: geometric,
    Spread.UNIFORM: uniform,
}
