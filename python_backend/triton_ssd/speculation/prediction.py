"""Best-first outcome prediction: which outcomes deserve a branch.

With the draft's probabilities q and its proposal x, the outcome "k accepted, then t" scores
q_1(x_1) ... q_k(x_k) * q_(k+1)(t). The paper spreads its branches over k by a fixed geometric rule. Ranking
them anew in every round spends the branches where the draft is unsure.
"""

import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from triton_ssd.speculation.messages import Proposal, SequenceId


class Guess(NamedTuple):
    score: float
    sequence: SequenceId
    accepted: int
    bonus: int


def guess_outcomes(sequence: SequenceId, proposal: Proposal) -> Iterator[Guess]:
    """Every outcome that the proposal's candidates suggest."""
    reach = 1.0  # the chance that the target accepts everything before this position
    for accepted, candidates in enumerate(proposal.candidates):
        drafted = proposal.tokens[accepted] if accepted < len(proposal.tokens) else None
        for token, probability in candidates.items():
            if token != drafted:  # Had the target picked the drafted token, it would have gone on.
                yield Guess(reach * probability, sequence, accepted, token)
        if drafted is not None:
            reach *= candidates.get(drafted, 0.0)


def best_guesses(guesses: Iterable[Guess], branches: int) -> list[Guess]:
    """Scores are probabilities, so one budget serves the guesses of all sequences."""
    return heapq.nlargest(branches, guesses)
