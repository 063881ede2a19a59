"""The measured quantities in the inequalities of `selection.py`, as they stand for one round."""

from typing import NamedTuple

from triton_ssd.speculation.costs import Curve

# A step of so many rows for each sequence brings about half of what the widest would. It comes from
# `tests/benchmarks/sweep.py`, where 2 and 6 are as fast for trees, and 4% slower for chains.
_HALF_WIDTH = 16
_MOST_STEPS = 16  # With a step for each level of a default proposal, further time is better spent on width.


class Prices(NamedTuple):
    throughput: float  # It is in tokens a second, of the whole batch.
    cutoff: float  # This is the usual score of the best node that is not proposed.
    verification: Curve  # Each curve gives the seconds of a pass by its rows.
    step: Curve  # This is a draft step while the target waits,
    step_ahead: Curve  # and this one while it verifies.
    call_seconds: float  # For each of its steps, a wait takes so long beyond the passes.
    call_ahead_seconds: float  # A whole call beside a verification, whose own call goes first, takes so long.
    step_width: int  # A draft step has at most so many rows.

    def steps_within(self, seconds: float, batch: int) -> tuple[int, int]:
        """How many draft steps a call of that length takes, and how many rows each may have.

        Fewer steps can be wider. There are at least two, so that even a slow draft gets beyond the outcome.
        """
        for_steps = seconds - self.call_ahead_seconds
        best, best_value = (2, min(batch, self.step_width)), 0.0
        for steps in range(2, _MOST_STEPS + 1):
            width = min(self.step_ahead.rows_within(for_steps / steps), self.step_width)
            if not width:
                break
            if (value := steps * width / (width + _HALF_WIDTH * batch)) > best_value:
                best, best_value = (steps, width), value
        return best
