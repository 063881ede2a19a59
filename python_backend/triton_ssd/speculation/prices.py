"""The measured quantities in the inequalities of `selection.py`, as they stand for one round."""

from typing import NamedTuple

from triton_ssd.speculation.costs import Curve

# A step of this many rows for each sequence gains about half of what the widest would. In `benchmarks/rounds/sweep.py`,
# 2 and 6 are as fast for trees, and 4% slower for chains.
_HALF_WIDTH = 16
_MOST_STEPS = 16  # That is a step for each level of a default proposal. Further time is better spent on width.


class Prices(NamedTuple):
    throughput: float  # tokens a second, of the whole batch
    cutoff: float  # the usual score of the best node that is not proposed
    verification: Curve  # the seconds of the target's pass, by its rows
    step: Curve  # the seconds of a draft step while the target waits
    step_ahead: Curve  # the seconds of a draft step while the target verifies
    call_seconds: float  # the overhead of a call that the target waits for, per step
    call_ahead_seconds: float  # the overhead of a whole call during a verification, which is sent before it
    step_width: int  # the most rows in a draft step

    def steps_within(self, seconds: float, batch: int) -> tuple[int, int]:
        """The number and the width of the draft steps that make the best use of the seconds. Fewer steps can be wider.

        There are at least two, so that even a slow draft gets beyond the outcome.
        """

        def gain_rate(option: tuple[int, int]) -> float:
            """What the call gains for each second of the round, which a late draft makes longer."""
            steps, width = option
            round_seconds = max(seconds, self.call_ahead_seconds + steps * self.step_ahead(width))
            return steps * width / (width + _HALF_WIDTH * batch) / round_seconds

        options = []
        for steps in range(2, _MOST_STEPS + 1):
            width = self.step_ahead.rows_within((seconds - self.call_ahead_seconds) / steps)
            if not width:
                break
            options.append((steps, min(width, self.step_width)))
        if len(options) < 2:  # Not even three steps fit, so it may pay to be late.
            options += [(2, self.step_width // 2**halvings) for halvings in range(self.step_width.bit_length())]
        return max(options, key=gain_rate)
