"""Nodes come from sources. Each suggests children for a node, and `Calibration` turns all that they suggest into the
probabilities that the target picks those children. It learns them from what the target really picks.

The sources are the draft, in this file, and then `guesses.py` and `lookup/`.
"""

from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple, Protocol, Self

from triton_ssd.sampling.acceptance import Candidates
from triton_ssd.speculation.paths import Expansions, Tokens

Probabilities = dict[int, float]  # by token, with the likeliest first

# In `benchmarks/rounds/sweep.py`, a third of this rate is as fast. A rate of 0 is at most 2% slower, but there the
# priors fit the models.
_LEARNING_RATE = 0.03
_ACCEPTANCE_TOKENS = 100  # An average over this many tokens has a standard error of about 0.03.
_ALMOST_CERTAIN = 0.999  # Only a forced token is certain, and so gets a row at any price.


class Weights(NamedTuple):
    """Calibration weights, which turn a source's own probabilities into those of the target's pick."""

    certain: float  # how often the first candidate is picked if the source gives it the probability 1
    uncertain: float  # how often it is picked if the source gives it 0
    others: float  # the factor on the probability of every other candidate

    def apply(self, candidates: Candidates) -> Probabilities:
        certain, uncertain, others = self
        probabilities = {token: others * own for token, own in candidates.items()}
        first = next(iter(candidates))
        probabilities[first] = uncertain + (certain - uncertain) * candidates[first]
        return probabilities

    def learn(self, candidates: Candidates, merged: Probabilities, picked: int) -> Self:
        """Take one step of gradient descent on the squared error of the merged probabilities."""
        first, *rest = candidates
        error = float(picked == first) - merged[first]
        error_of_rest = float(picked in rest) - sum(merged[token] for token in rest)
        return type(self)(
            _nudged(self.certain, error * candidates[first]),
            _nudged(self.uncertain, error * (1 - candidates[first])),
            _nudged(self.others, error_of_rest),
        )


EXACT = Weights(certain=1.0, uncertain=0.0, others=1.0)  # This prior changes no probability, and never learns.


class Suggestion(NamedTuple):
    kind: str  # Suggestions of one kind are right equally often, so they share their weights.
    candidates: Candidates  # at least one, the best first
    prior: Weights  # the weights until the kind has learnt its own
    final: bool = False  # whether later sources are left out at this node


class Source(Protocol):
    def suggest(self, path: Tokens, earlier: Suggestion | None) -> Suggestion | None:
        """The children of the node at this path. `earlier` is the last suggestion that another source made there."""


class Pick(NamedTuple):
    """A token that the target picked at a node, which shows how good the suggestions there were."""

    token: int
    suggestions: list[Suggestion]
    drafted: int | None = None  # the draft's first candidate, if it had run on the node


DRAFT = "draft"
DRAFT_PRIOR = Weights(certain=0.995, uncertain=0.05, others=0.95)  # The default pair is close to these.


class Drafted(NamedTuple):
    """The draft as a source. It knows the children of the expanded nodes."""

    expansions: Expansions
    by_rank: tuple[float, ...] = ()  # If there are any, they replace the draft's probabilities. See `Spread`.

    def suggest(self, path: Tokens, earlier: Suggestion | None) -> Suggestion | None:
        if (expansion := self.expansions.get(path)) is None:
            return None
        candidates, draw, forced = expansion
        if forced:
            return Suggestion("forced", candidates, EXACT, final=True)
        final = draw is not None  # Under the rejection rule, the proposal must follow the token that the draft drew.
        if self.by_rank:
            return Suggestion("ranked", dict(zip(candidates, self.by_rank, strict=False)), EXACT, final)
        return Suggestion(DRAFT, candidates, DRAFT_PRIOR, final)


class AcceptanceRate(NamedTuple):
    """How often the target picks the draft's first candidate, as a moving average."""

    rate: float = 0.75  # The prior is typical of two models from one family.
    samples: int = 8  # It counts as few tokens, so that a few rounds outweigh it.

    def add(self, accepted: bool) -> Self:
        sample = _ALMOST_CERTAIN if accepted else 0.0
        rate = self.rate + (sample - self.rate) / self.samples
        return type(self)(rate, min(self.samples + 1, _ACCEPTANCE_TOKENS))

    def forget(self, share: float) -> Self:
        """Move the rate towards its prior, so that a draft that was given up is tried again."""
        return self._replace(rate=self.rate + share * (AcceptanceRate().rate - self.rate))


class Calibration(NamedTuple):
    """What the target's picks have taught. It holds no token. Each request starts from its tenant's."""

    weights: dict[str, Weights] = {}  # noqa: RUF012 - by kind, and never changed in place
    acceptance: AcceptanceRate = AcceptanceRate()

    def merge(self, suggestions: Iterable[Suggestion]) -> Probabilities:
        """Each suggestion takes its share of the probability, and the earlier ones divide what it leaves."""
        merged: Probabilities = {}
        for kind, candidates, prior, _ in suggestions:
            own = self.weights.get(kind, prior).apply(candidates)
            merged = _mixed(merged, own) if merged else own
        return merged

    def learn(self, picks: Iterable[Pick]) -> Self:
        """Each suggestion is judged by its merge with those before it."""
        calibration = self
        for token, suggestions, drafted in picks:
            weights, acceptance = dict(calibration.weights), calibration.acceptance
            for count, (kind, candidates, prior, _) in enumerate(suggestions, start=1):
                if prior != EXACT:
                    merged = calibration.merge(suggestions[:count])
                    weights[kind] = weights.get(kind, prior).learn(candidates, merged, token)
            if drafted is not None:
                acceptance = acceptance.add(accepted=token == drafted)
            calibration = type(self)(weights, acceptance)
        return calibration


def _mixed(earlier: Probabilities, own: Probabilities) -> Probabilities:
    left = max(0.0, 1 - sum(own.values()))
    mixed = {token: left * probability for token, probability in earlier.items()}
    for token, probability in own.items():
        mixed[token] = mixed.get(token, 0.0) + probability
    return dict(sorted(mixed.items(), key=itemgetter(1), reverse=True))


def _nudged(weight: float, error: float) -> float:
    return min(max(weight + _LEARNING_RATE * error, 0.0), _ALMOST_CERTAIN)
