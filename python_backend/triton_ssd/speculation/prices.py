"""The measured quantities in the inequalities of `selection.py`, as they stand for one round."""

from typing import NamedTuple

from triton_ssd.speculation.costs import Curve
from triton_ssd.speculation.paths import MAX_LOOKAHEAD

_AHEAD_SHARE = 1.0
_HALF_WIDTH = 6
_USEFUL_STEPS = 16


class Prices(NamedTuple):
    throughput: float  # It is in tokens a second, of the whole batch.
    cutoff: float  # This is the usual score of the best node that is not proposed.
    verification: Curve  # Each curve gives the seconds of a pass by its rows.
    step: Curve  # This is a draft step while the target waits,
    step_ahead: Curve  # and this one while it verifies.
    call_seconds: float  # A call to the draft takes so long beyond its steps.
    step_width: int  # A draft step has at most so many rows.

    def steps_within(self, seconds: float, batch: int) -> tuple[int, int]:
        """How many draft steps to take in that time, and how many rows each may have.

        Fewer steps can be wider. A step of w rows for each sequence brings about w / (w + _HALF_WIDTH) of what the
        widest would. There are at least two, so that a slow draft gets beyond the outcome.
        """
        seconds = _AHEAD_SHARE * seconds - self.call_seconds
        options = []
        for steps in range(2, min(_USEFUL_STEPS, MAX_LOOKAHEAD) + 1):
            width = min(self.step_ahead.rows_within(seconds / steps), self.step_width)
            if width < 1:
                break
            options.append((steps * width / (width + _HALF_WIDTH * batch), steps, width))
        _, steps, width = max(options, default=(0, 2, min(batch, self.step_width)))
        return steps, width
