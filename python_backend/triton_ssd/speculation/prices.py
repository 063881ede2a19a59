"""The measured quantities in the inequalities of `selection.py`, as they stand for one round."""

from typing import NamedTuple

from triton_ssd.speculation.costs import Curve

# A step of so many rows for each sequence brings about half of what the widest would. It comes from
# `benchmarks/rounds/sweep.py`, where 2 and 6 are as fast for trees, and 4% slower for chains.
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

        Fewer steps can be wider. There are at least two, so that even a slow draft gets beyond the outcome. If it is
        late anyway, it takes the width that brings the most for its time.
        """

        def value(steps: int, width: int) -> float:
            """What the call brings, over the length of the round. A late draft makes that longer."""
            length = max(seconds, self.call_ahead_seconds + steps * self.step_ahead(width))
            return steps * width / (width + _HALF_WIDTH * batch) / length

        options = []
        for steps in range(2, _MOST_STEPS + 1):
            if not (width := self.step_ahead.rows_within((seconds - self.call_ahead_seconds) / steps)):
                break
            options.append((steps, min(width, self.step_width)))
        if len(options) < 2:  # Not even three steps fit.
            options += [(2, max(1, self.step_width >> halvings)) for halvings in range(self.step_width.bit_length())]
        return max(options, key=lambda option: value(*option))
