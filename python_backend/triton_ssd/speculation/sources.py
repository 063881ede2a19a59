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

# In `benchmarks/rounds/sweep.py`, a third of it is as fast, and none up to 2% slower, as the priors fit that pair.
_LEARNING_RATE = 0.03
_ACCEPTANCE_TOKENS = 100  # An average over about so many tokens has a standard error of 0.03.
_MOST = 0.999  # Only a forced token is certain, and so gets a row at any price.


class Weights(NamedTuple):
    """How far a kind of suggestion holds. A source can be unsure and yet right, or sure and wrong."""

    certain: float  # This is how often its first candidate is picked if it gives that a probability of 1,
    uncertain: float  # and this if it gives it 0.
    others: float  # Each other candidate is picked this many times as often as the source says.

    def apply(self, candidates: Candidates) -> Probabilities:
        certain, uncertain, others = self
        probabilities = {token: others * own for token, own in candidates.items()}
        first = next(iter(candidates))
        probabilities[first] = uncertain + (certain - uncertain) * candidates[first]
        return probabilities

    def learn(self, candidates: Candidates, merged: Probabilities, picked: int) -> Self:
        """Take one step down the squared error of the merged probabilities."""
        first, *rest = candidates
        error = (picked == first) - merged[first]
        error_of_rest = (picked in rest) - sum(merged[token] for token in rest)
        return type(self)(
            _nudged(self.certain, error * candidates[first]),
            _nudged(self.uncertain, error * (1 - candidates[first])),
            _nudged(self.others, error_of_rest),
        )


EXACT = Weights(certain=1.0, uncertain=0.0, others=1.0)  # A kind with this prior is taken at its word, for good.


class Suggestion(NamedTuple):
    kind: str  # Suggestions of one kind hold equally often, so they share their weights.
    candidates: Candidates  # There is at least one, and the best comes first.
    prior: Weights  # These count until the kind has learnt its own.
    final: bool = False  # No later source is asked.


class Source(Protocol):
    def suggest(self, path: Tokens, earlier: Suggestion | None) -> Suggestion | None:
        """The children of the node at this path. `earlier` is the last suggestion that another source made there."""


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
    """How often the target picks the draft's first candidate, as a moving average over so many tokens."""

    rate: float = 0.75  # This prior is about what pairs of one family reach,
    samples: int = 8  # and it counts for so little that a few rounds outweigh it.

    def add(self, accepted: bool) -> Self:
        rate = self.rate + (accepted * _MOST - self.rate) / self.samples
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

    def learn(self, suggestions: list[Suggestion], picked: int) -> Self:
        """The target has picked a token at a node with these suggestions. Each is judged with those before it."""
        weights = dict(self.weights)
        for count, (kind, candidates, prior, _) in enumerate(suggestions, start=1):
            if prior != EXACT:
                weights[kind] = weights.get(kind, prior).learn(candidates, self.merge(suggestions[:count]), picked)
        return self._replace(weights=weights)


def _mixed(earlier: Probabilities, own: Probabilities) -> Probabilities:
    left = max(0.0, 1 - sum(own.values()))
    mixed = {token: left * probability for token, probability in earlier.items()}
    for token, probability in own.items():
        mixed[token] = mixed.get(token, 0.0) + probability
    return dict(sorted(mixed.items(), key=itemgetter(1), reverse=True))


def _nudged(weight: float, error: float) -> float:
    return min(max(weight + _LEARNING_RATE * error, 0.0), _MOST)
