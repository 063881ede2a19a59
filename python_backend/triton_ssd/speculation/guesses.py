"""Guesses: at a node that it has not run on, the draft will likely say what it said after the same last tokens.

A guessed child can take a row in the same draft step as its parent. Where the guess was right, that step has deepened
the tree by two levels or more. This is token recycling (Luo et al., arXiv 2408.08696), applied to the draft.

The draft keeps a table for each sequence, since it chooses its rows between its steps. The orchestrator keeps the same
table, since a guessed node can enter a proposal too.
"""

import math
from itertools import islice
from operator import itemgetter

from triton_ssd.sampling.acceptance import Candidates
from triton_ssd.sampling.settings import Sampling
from triton_ssd.sampling.token_noise import token_noise
from triton_ssd.speculation.paths import Expansions, Tokens
from triton_ssd.speculation.sources import Suggestion, Weights

# The priors by the length of the key, which is a node's last tokens. Longer keys are tried first. The weights are
# fitted to 15 greedy answers of the default pair. A key of four tokens, averaging all that the draft said after a key,
# or further entries from the text itself would each gain about 1%.
PRIORS = {3: Weights(0.88, 0.0, 0.99), 2: Weights(0.73, 0.04, 0.99), 1: Weights(0.47, 0.0, 0.99)}
KINDS = {length: f"guess after {length}" for length in PRIORS}
LONGEST_KEY = max(PRIORS)
_MOST_KEYS = 8192  # This is up to about 4 MB, and what some 40 rounds add on a GPU.

Table = dict[Tokens, tuple[Candidates, int]]  # by key: the draft's candidates there, and their position


class Guesses:
    """A source for one sequence's tree. Its table holds nothing from any other sequence."""

    def __init__(self, sampling: Sampling, tail: Tokens = (), length: int = 0, table: Table | None = None) -> None:
        """The text has `length` tokens, and ends in the `tail`."""
        self._sampling, self._tail, self._length = sampling, tail, length
        self._table: Table = {} if table is None else table

    def after(self, tokens: Tokens) -> "Guesses":
        """The source for the text with these further tokens. Both share the table."""
        tail = (self._tail + tokens[-LONGEST_KEY:])[-LONGEST_KEY:]
        return Guesses(self._sampling, tail, self._length + len(tokens), self._table)

    def remember(self, expansions: Expansions) -> None:
        """Store what the draft has said. Where two nodes end in the same tokens, the later one wins."""
        table = self._table
        for path, expansion in expansions.items():
            if not expansion.forced:
                last = self._tail + path
                entry = expansion.candidates, self._length + len(path)
                for length in PRIORS:
                    table[last[-length:]] = entry
        if len(table) > _MOST_KEYS:
            for key in list(islice(table, len(table) // 2)):
                del table[key]

    def suggest(self, path: Tokens, earlier: Suggestion | None) -> Suggestion | None:
        if earlier:  # The draft has run on the node.
            return None
        last = self._tail + path
        for length, prior in PRIORS.items():
            if entry := self._table.get(last[-length:]):
                candidates, position = entry
                return Suggestion(KINDS[length], self._renoised(candidates, position, self._length + len(path)), prior)
        return None

    def _renoised(self, candidates: Candidates, old: int, new: int) -> Candidates:
        """Move candidates to a new position: take the old one's noise off their logits, and add the new one's."""
        temperature, seed = self._sampling.temperature, self._sampling.seed
        if not temperature or old == new:
            return candidates
        logits = [
            (token, math.log(own) + temperature * (token_noise(seed, new, token) - token_noise(seed, old, token)))
            for token, own in candidates.items()
            if own > 0
        ]
        logits.sort(key=itemgetter(1), reverse=True)
        _, highest = logits[0]
        weights = {token: math.exp(logit - highest) for token, logit in logits}
        scale = sum(candidates.values()) / sum(weights.values())
        return {token: scale * weight for token, weight in weights.items()}
