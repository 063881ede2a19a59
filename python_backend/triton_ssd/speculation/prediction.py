"""Outcome prediction: how likely each outcome of a round is.

With the draft's probabilities q and its proposal x, the outcome "k accepted, then t" scores
q_1(x_1) ... q_k(x_k) * q_(k+1)(t). `spread.py` decides which of these guesses get a branch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from triton_ssd.speculation.messages import Candidates, Proposal, SequenceId


class Guess(NamedTuple):
    """An outcome that the round may have. Guesses sort by their scores."""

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
