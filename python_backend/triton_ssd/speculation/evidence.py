"""What the policy knows: costs and rates that are measured while serving.

Whatever has not been measured is guessed hopefully, and every measurement fades. So a tactic that lost is tried again
once the evidence against it is old. That is all the probing there is.
"""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import median_low
from typing import NamedTuple

from triton_ssd.speculation.messages import DraftReply, Proposal, Stem, Tokens
from triton_ssd.speculation.ngram import LONGEST_MATCH, Match

MEMORY = 512  # rounds
MISS_EXPONENT = 0.7  # With B branches, the share of misses goes as B to the minus this, on the default pair.
_SAMPLES = 7  # the latest, of each size
_SIZE_STEP = math.sqrt(2)
_FIRST_MEMORY = 24  # rounds, for the very first times: a server that has just started is often slow


@dataclass
class Rate:
    """A ratio of two fading sums, which starts at `prior` and drifts back to it."""

    prior: float
    weight: float = 4.0  # how many tries the prior counts for
    part: float = 0.0
    whole: float = 0.0

    @property
    def value(self) -> float:
        return (self.part + self.prior * self.weight) / (self.whole + self.weight)

    def add(self, part: float, whole: float) -> None:
        self.part, self.whole = self.part + part, self.whole + whole

    def add_round(self, accepted: int, proposed: int) -> None:
        """The tokens after a rejected one were never tried."""
        self.add(accepted, min(accepted + 1, proposed))

    def fade(self, rounds: int) -> None:
        kept = math.exp(-2 * rounds / MEMORY)
        self.part, self.whole = self.part * kept, self.whole * kept


class _Sample(NamedTuple):
    rows: float
    seconds: float
    stale: int  # from this round on


class Curve:
    """The seconds of a pass by its rows. `now` counts rounds."""

    def __init__(self) -> None:
        self._samples = defaultdict[int, deque[_Sample]](lambda: deque(maxlen=_SAMPLES))  # by size
        self._rows: list[float] = []  # the fitted points, in rising order
        self._seconds: list[float] = []

    def __bool__(self) -> bool:
        return bool(self._rows)

    @property
    def reach(self) -> float:
        """The most rows that the samples say something about."""
        return self._rows[-1] if self else 0.0

    def covers(self, rows: float) -> bool:
        """Whether the time for so many rows rests on samples of about that size, and is no mere proportion."""
        return bool(self) and self._rows[0] / _SIZE_STEP <= rows <= self.reach

    def add(self, rows: float, seconds: float, now: int) -> None:
        stale = now + min(MEMORY, _FIRST_MEMORY + 2 * now)
        self._samples[round(math.log(rows, _SIZE_STEP))].append(_Sample(rows, seconds, stale))

    def fit(self, now: int) -> None:
        """A point for each size with two fresh samples or more. One could be a hiccup."""
        fresh = ([each for each in samples if now < each.stale] for _, samples in sorted(self._samples.items()))
        typical = [_median(samples) for samples in fresh if len(samples) > 1]
        self._rows = [sample.rows for sample in typical]
        # A smaller pass is never the slower one.
        self._seconds = list(accumulate((sample.seconds for sample in reversed(typical)), min))[::-1]
        if typical:  # The last slope is trusted up to twice the largest size.
            rows, seconds = self._rows[-2:], self._seconds[-2:]
            slope = (seconds[-1] - seconds[0]) / (rows[-1] - rows[0] or 1)
            self._rows.append(2 * rows[-1])
            self._seconds.append(seconds[-1] + min(slope * rows[-1], seconds[-1]))

    def __call__(self, rows: float) -> float:
        """Straight between the points, and in proportion outside them. Without any, a pass is taken to be free."""
        after = bisect_right(self._rows, rows)
        if not 0 < after < len(self._rows):
            nearest = max(0, after - 1)
            return self._seconds[nearest] * rows / self._rows[nearest] if self else 0.0
        (left, right), (low, high) = self._rows[after - 1 : after + 1], self._seconds[after - 1 : after + 1]
        return low + (high - low) * (rows - left) / (right - left)


def _median(samples: list[_Sample]) -> _Sample:
    return sorted(samples, key=lambda sample: sample.seconds)[(len(samples) - 1) // 2]


@dataclass
class Costs:
    """Of both models, either while the other is idle or while it works. They differ where the two share a device."""

    verification: Curve = field(default_factory=Curve)  # a whole call
    step: Curve = field(default_factory=Curve)  # one pass of the draft
    overheads: deque[float] = field(default_factory=lambda: deque([0.0], _SAMPLES))  # of a call to the draft
    overhead: float = 0.0

    def fit(self, now: int) -> None:
        self.verification.fit(now)
        self.step.fit(now)
        self.overhead = median_low(self.overheads)


class Evidence:
    """The pipeline reports what happens. The forecast reads the rates and the costs."""

    def __init__(self) -> None:
        self.rounds = 0
        self.seconds = 0.0  # in those rounds' verifications
        self.alone, self.overlapped = Costs(), Costs()
        self.acceptance = Rate(0.75)  # of a drafted token, if those before it were accepted
        self.sureness = Rate(0.75)  # the draft's own probability for its best token
        self.misses = Rate(0.75)  # with one branch
        # [n]: the acceptance of a token that is copied after an n-gram match of n tokens
        self.after_match = [Rate(length / (length + 4)) for length in range(LONGEST_MATCH + 1)]
        self.after_any_match = Rate(0.2)  # the same whatever the length, 0 too
        # [n]: of all tokens, the share from rounds after a match of n. They add up to 1.
        self.match_shares = [Rate(float(length == 0)) for length in range(LONGEST_MATCH + 1)]
        self.draft_stops = True  # where it grows unsure. A draft whose steps are all queued at once cannot.
        self._fitted = 0

    def verified(self, rows: int, seconds: float, overlapped: bool) -> None:
        self.rounds, self.seconds = self.rounds + 1, self.seconds + seconds
        self._costs(overlapped).verification.add(rows, seconds, self.rounds)

    def drafted(self, stems: Sequence[Stem], reply: DraftReply, seconds: float, overlapped: bool) -> None:
        lengths = [len(proposal.tokens) for proposal in reply.proposals]
        if steps := max(lengths, default=0):
            costs = self._costs(overlapped)
            costs.step.add(sum(lengths) / steps, reply.pass_seconds / steps, self.rounds)
            costs.overheads.append(seconds - reply.pass_seconds)
        if stems and stems[0].confidence and lengths[0] > reply.proposals[0].sure(stems[0].confidence) + 1:
            self.draft_stops = False

    def judged(self, drafted: Proposal, accepted: int) -> None:
        """The target accepted so many tokens of a proposal that the draft made."""
        self.acceptance.add_round(accepted, len(drafted.tokens))
        tried = drafted.candidates[: accepted + 1]
        self.sureness.add(sum(max(candidates.values()) for candidates in tried), len(tried))

    def looked_up(self, branches: int, hit: bool) -> None:
        self.misses.add(not hit, branches**-MISS_EXPONENT if branches else 1.0)

    def compared(self, match: Match, tokens: Tokens) -> None:
        """The target's `tokens` show how a match would have fared, so it need not be proposed to be measured."""
        agreeing = [copied == token for copied, token in zip(match.tokens, tokens, strict=False)] or [False]
        accepted = [*agreeing, False].index(False)
        for rate in (self.after_match[match.length], self.after_any_match):
            rate.add_round(accepted, len(agreeing))
        for length, share in enumerate(self.match_shares):
            share.add(len(tokens) * (length == match.length), len(tokens))

    def fit(self) -> None:
        """Fade the rates by the rounds since the last time, and draw the curves anew."""
        of_matches = self.after_any_match, *self.after_match, *self.match_shares
        for rate in (self.acceptance, self.sureness, self.misses, *of_matches):
            rate.fade(self.rounds - self._fitted)
        self.alone.fit(self.rounds)
        self.overlapped.fit(self.rounds)
        self._fitted = self.rounds

    def _costs(self, overlapped: bool) -> Costs:
        return self.overlapped if overlapped else self.alone
