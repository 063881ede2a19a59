"""Lookup as a source of nodes.

`search.py` finds a few matches in each round. At a node, those that still agree with its path vote on its child.
"""

from itertools import takewhile
from operator import itemgetter
from typing import NamedTuple

from triton_ssd.speculation.lookup.ngrams import LONGEST_MATCH
from triton_ssd.speculation.paths import Tokens
from triton_ssd.speculation.sources import DRAFT, Suggestion, Weights

# Without a draft, matches of one token add 17% to a round's tokens. Against a draft's pick, they are right once in 70.
SHORTEST_MATCH, SHORTEST_BESIDE_DRAFT = 1, 2

# These three are fitted to trial 1 of the dialogues in `benchmarks/rounds/dialogues.py`.
_VOTES = tuple(length**1.5 for length in range(LONGEST_MATCH + 1))  # by the length of a match
_OTHER_VOTES, _OTHER_SHARE = 4.3, 0.025  # the votes for all tokens that no match has: fixed, and as a share

_LONG = 4  # Matches from this length on learn apart from the shorter ones. It was chosen by hand.
# Rounded from least squares: `alone` on those dialogues, and the others on 15 greedy answers of the default pair.
# They count only for a server's first few hundred tokens.
_PRIORS = {
    "alone": Weights(0.99, 0.0, 0.8),
    "with the draft": Weights(0.6, 0.0, 0.05),
    "against the draft": Weights(0.1, 0.0, 0.02),
    "with a guess": Weights(0.5, 0.0, 0.1),
    "against a guess": Weights(0.6, 0.0, 0.1),
}


class Match(NamedTuple):
    """The text's last `length` tokens stood elsewhere too, and `tokens` followed them there."""

    length: int
    tokens: Tokens
    weight: float = 1.0  # a factor on its votes
    predicted: bool = False  # whether that was in the request's prediction


class Lookup(NamedTuple):
    """A round's matches. They are few enough to be sent to the draft."""

    matches: tuple[Match, ...]
    forced: int = 0  # The matches start after this many forced tokens, through which every path leads.

    def suggest(self, path: Tokens, earlier: Suggestion | None) -> Suggestion | None:
        if len(path) < self.forced:
            return None
        path = path[self.forced :]
        depth = len(path)
        votes: dict[int, float] = {}
        longest, any_predicted = 0, False
        for length, tokens, weight, predicted in self.matches:
            if tokens[:depth] == path and len(tokens) > depth:
                length = min(length + depth, LONGEST_MATCH)
                votes[tokens[depth]] = votes.get(tokens[depth], 0.0) + weight * _VOTES[length]
                longest = max(longest, length)
                any_predicted |= predicted
        if not votes:
            return None
        total = (1 + _OTHER_SHARE) * sum(votes.values()) + _OTHER_VOTES
        candidates = {token: own / total for token, own in sorted(votes.items(), key=itemgetter(1), reverse=True)}
        agreement = _agreement(next(iter(candidates)), earlier)
        kind = f"{'long' if longest >= _LONG else 'short'} {'prediction' if any_predicted else 'lookup'} {agreement}"
        # A user who sends a prediction is believed over the draft, until the target has shown otherwise.
        return Suggestion(kind, candidates, _PRIORS["alone" if any_predicted else agreement])

    def below(self, vocab_size: int) -> "Lookup":
        """Cut each match before its first token that is outside a model's vocabulary."""
        if all(max(match.tokens, default=0) < vocab_size for match in self.matches):
            return self
        cut = (each._replace(tokens=tuple(takewhile(vocab_size.__gt__, each.tokens))) for each in self.matches)
        return self._replace(matches=tuple(cut))


def _agreement(token: int, earlier: Suggestion | None) -> str:
    if earlier is None:
        return "alone"
    side = "with" if token == next(iter(earlier.candidates)) else "against"
    return f"{side} {'the draft' if earlier.kind == DRAFT else 'a guess'}"
