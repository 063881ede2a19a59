"""The cost model: how many tokens a second a tactic should give, if every sequence of the batch follows it."""

from triton_ssd.speculation.evidence import MISS_EXPONENT, Costs, Evidence
from triton_ssd.speculation.messages import Mode
from triton_ssd.speculation.tactic import Tactic

_INSTANT = 1e-6  # seconds, for a pass that was never measured


def expected_tokens(acceptance: float, lookahead: int) -> float:
    """From one round: the accepted ones, and the bonus token."""
    return (1 - acceptance ** (lookahead + 1)) / (1 - acceptance) if acceptance < 1 else lookahead + 1


class Forecast:
    def __init__(self, evidence: Evidence, batch: int, cache_capacity: int) -> None:
        self._evidence, self._batch = evidence, batch
        self._room = cache_capacity / batch  # for the branches of one sequence
        self._alone, self._overlapped = evidence.alone, evidence.overlapped

    def speed(self, tactic: Tactic, acceptance: float | None = None) -> float:
        """At the measured acceptance, unless another is given."""
        acceptance = self._evidence.acceptance.value if acceptance is None else acceptance
        tokens, seconds = (self._at_once if tactic.mode == Mode.SSD else self._in_turn)(tactic, acceptance)
        return self._batch * tokens / seconds

    def is_measured(self, tactic: Tactic) -> bool:
        """If not, its speed is only a hope, which is meant to get it tried and can be far too high."""
        costs = self._overlapped if tactic.mode == Mode.SSD else self._alone
        drafting_is_known = bool(costs.step) or not tactic.lookahead
        return drafting_is_known and costs.verification.covers(self._batch * (tactic.lookahead + 1))

    def match_speed(self, acceptance: float, lookahead: int) -> float:
        """Of proposals that cost nothing to make."""
        return self._batch * expected_tokens(acceptance, lookahead) / self._verifying(self._alone, lookahead)

    def _hit_rate(self, tactic: Tactic) -> float:
        return max(0.0, 1 - self._evidence.misses.value * min(tactic.branches, self._room) ** -MISS_EXPONENT)

    def _in_turn(self, tactic: Tactic, acceptance: float) -> tuple[float, float]:
        """The tokens of a sequence, and the seconds, in a round of `sd`. `ar` is that with no lookahead."""
        drafting = self._drafting(self._alone, self._batch, tactic.lookahead)
        return expected_tokens(acceptance, tactic.lookahead), drafting + self._verifying(self._alone, tactic.lookahead)

    def _at_once(self, tactic: Tactic, acceptance: float) -> tuple[float, float]:
        """The same for `ssd`. One miss makes the whole batch wait, so a large one is better off without a redraft."""
        hit = self._hit_rate(tactic)
        any_miss = 1 - hit**self._batch
        length, tokens, stall = self._after_miss(tactic, acceptance, self._batch * (1 - hit) / (any_miss or 1))
        verifying = self._verifying(self._overlapped, hit * tactic.lookahead + (1 - hit) * length)
        scoring = 0 if stall else any_miss * self._drafting(self._overlapped, self._batch, 1)
        seconds = verifying + self._lateness(tactic, verifying - scoring) + any_miss * stall
        return hit * expected_tokens(acceptance, tactic.lookahead) + (1 - hit) * tokens, seconds

    def _after_miss(self, tactic: Tactic, acceptance: float, missing: float) -> tuple[int, float, float]:
        """The length of the fallback's proposal, the tokens that it gives, and the wait for `missing` of them."""
        if length := tactic.redraft_lookahead:
            stall = self._drafting(self._alone, max(1, missing), length + 1)
            return length, expected_tokens(acceptance, length), stall or _INSTANT
        length = tactic.copy_lookahead
        return length, expected_tokens(self._evidence.after_any_match.value, length), 0.0

    def _lateness(self, tactic: Tactic, hidden: float) -> float:
        """The wait for the branches, of which `hidden` seconds cost nothing. After those, only the winners go on."""
        steps, rows = tactic.lookahead + 1, self._batch * min(tactic.branches, self._room)
        needed = self._drafting(self._overlapped, max(1, rows), steps)
        if needed <= hidden:
            return 0.0
        return min(needed - hidden, (1 - hidden / needed) * self._drafting(self._alone, self._batch, steps))

    def _verifying(self, costs: Costs, lookahead: float) -> float:
        """In seconds. Until these costs are measured, the others stand in for them."""
        curve = costs.verification or self._alone.verification or self._overlapped.verification
        rows, overlapped = self._batch * (lookahead + 1), self._overlapped.verification
        if costs is self._alone and overlapped and rows > curve.reach:
            # Only `ssd` has run so many rows. The hope is that the draft's rest halves their time.
            return min(curve(rows), max(curve(curve.reach), overlapped(rows) / 2))
        return curve(rows) or _INSTANT

    def _drafting(self, costs: Costs, rows: float, steps: int) -> float:
        curve = costs.step or self._alone.step or self._overlapped.step
        return costs.overhead + steps * curve(rows) if steps else 0.0
