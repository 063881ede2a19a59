"""Outcome prediction: which outcomes deserve a branch.

With the draft's probabilities q and its proposal x, the outcome "k accepted, then t" scores
q_1(x_1) ... q_k(x_k) * q_(k+1)(t). `best-first` takes the best scores, and so spends the branches where the draft is
unsure in this very round. The paper's spreads fix the number of branches for each k beforehand.
"""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from triton_ssd.speculation.controls import Spread
from triton_ssd.speculation.messages import Candidates, Proposal, SequenceId


class Guess(NamedTuple):
    score: float  # a probability, so those of different sequences compare
    sequence: SequenceId
    accepted: int
    bonus: int


@dataclass
class Calibration:
    """Learns, for one sequence, how much more often the draft is right than its probabilities say.

    A draft can be unsure and yet always right, as on text where the target is just as unsure. Taken at its word,
    it would never get a branch for full acceptance. The start is hopeful, and a few rounds outweigh it.
    """

    doubt: float = 1.0  # the sum of 1 - q over the verified tokens: the rejections that the draft expected
    rejections: float = 0.1

    def learn(self, proposal: Proposal, accepted: int) -> None:
        if proposal.candidates:
            verified = zip(proposal.tokens[: accepted + 1], proposal.candidates, strict=False)
            self.doubt += sum(1 - candidates.get(token, 0.0) for token, candidates in verified)
            self.rejections += accepted < len(proposal.tokens)

    def adjust(self, candidates: Candidates, favourite: int) -> Candidates:
        """Move the share of doubt that has proved idle to the draft's own pick."""
        kept = min(1.0, self.rejections / self.doubt)
        return {token: kept * q + (1 - kept) * (token == favourite) for token, q in candidates.items()}


def guess_outcomes(sequence: SequenceId, proposal: Proposal, calibration: Calibration) -> Iterator[Guess]:
    """Every outcome that the proposal's candidates suggest, by the count of accepted tokens."""
    reach = 1.0  # the chance that the target accepts everything before this position
    for accepted, candidates in enumerate(proposal.candidates):
        drafted = proposal.tokens[accepted] if accepted < len(proposal.tokens) else None
        favourite = max(candidates, key=candidates.__getitem__) if drafted is None else drafted
        chances = calibration.adjust(candidates, favourite)
        for token, chance in chances.items():
            if token != drafted:  # Had the target picked the drafted token, it would have gone on.
                yield Guess(reach * chance, sequence, accepted, token)
        reach *= chances.get(favourite, 0.0)


def truncate(guesses: Iterable[Guess], branches: int, spread: Spread, length: int, acceptance: float) -> list[Guess]:
    """Those of one sequence's guesses that get a branch. Its proposal has `length` tokens."""
    if spread == Spread.BEST_FIRST:
        return heapq.nlargest(branches, guesses)
    counts = fan_out(branches, geometric(length, acceptance) if spread == Spread.GEOMETRIC else [1.0] * (length + 1))
    by_position = groupby(guesses, key=lambda guess: guess.accepted)
    return [guess for accepted, rivals in by_position for guess in heapq.nlargest(counts[accepted], rivals)]


def geometric(length: int, acceptance: float) -> list[float]:
    """The paper's Theorem 12: if F guesses miss 1/F of the time, a position's share is the root of its chance."""
    chances = [acceptance**accepted * (1 - acceptance) for accepted in range(length)] + [acceptance**length]
    return [chance**0.5 for chance in chances]


def fan_out(branches: int, shares: list[float]) -> list[int]:
    """Whole numbers in these proportions, by largest remainder."""
    exact = [branches * share / sum(shares) for share in shares]
    rounded_up = heapq.nlargest(branches - sum(map(int, exact)), range(len(exact)), key=lambda index: exact[index] % 1)
    return [int(count) + (index in rounded_up) for index, count in enumerate(exact)]
