"""Warns once if the speculation cache does not pay."""

import logging

logger = logging.getLogger(__name__)

LOW_HIT_RATE = 0.6
_WINDOW = 100  # the fewest lookups that make a rate
_PATIENCE = 300  # lookups in a row, in windows with a low rate


class HitRateWatch:
    def __init__(self) -> None:
        self._window_start = self._streak_start = (0.0, 0.0)  # hits and lookups until then
        self._warned = False

    def check(self, hits: float, lookups: float) -> None:
        """Both are totals since the start."""
        if self._warned or lookups - self._window_start[1] < _WINDOW:
            return
        if _rate(self._window_start, hits, lookups) >= LOW_HIT_RATE:
            self._streak_start = (hits, lookups)
        self._window_start = (hits, lookups)
        if (streak := lookups - self._streak_start[1]) >= _PATIENCE:
            self._warned = True
            logger.warning(
                "the hit rate of the speculation cache stays under %.0f%%: it was %.0f%% over the last %d lookups. "
                "Raise or leave out --branches and --cache-capacity, or choose a closer or faster --draft. "
                "A lower --lookahead and --proposal chain also hit more often, but give fewer tokens in a round. "
                "--mode auto leaves ssd wherever another mode is faster.",
                *(100 * LOW_HIT_RATE, 100 * _rate(self._streak_start, hits, lookups), streak),
            )


def _rate(start: tuple[float, float], hits: float, lookups: float) -> float:
    return (hits - start[0]) / (lookups - start[1])
