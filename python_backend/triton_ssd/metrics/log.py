"""What goes to the log: a line for each request, and one warning if the speculation cache does not pay."""

import logging
from datetime import UTC, datetime
from urllib.parse import quote

from triton_ssd.pipeline.observer import Summary

logger = logging.getLogger(__name__)

LOW_HIT_RATE = 0.6
_WINDOW = 100  # the fewest lookups that make a rate
_PATIENCE = 300  # lookups in a row, in windows with a low rate


def request_line(ended_at: float, summary: Summary) -> str:
    stats = summary.stats
    fields = {
        "time": datetime.fromtimestamp(ended_at, UTC).isoformat(timespec="milliseconds"),
        # The client chooses it. Without spaces, brackets or line breaks it can pass for no field, mark or error.
        "id": quote(summary.label, safe="/:", errors="replace") or "-",
        "finish_reason": summary.ending,
        "mode": summary.mode,
        "prompt_tokens": summary.prompt_tokens,
        "cached_tokens": stats.cached_tokens,
        "output_tokens": summary.output_tokens,
        "rounds": stats.rounds,
        "drafted": stats.drafted,
        "accepted": stats.accepted,
        "cache_hits": stats.cache_hits,
        "cache_misses": stats.cache_misses,
        "preemptions": stats.preemptions,
        "queue_seconds": f"{stats.queue_seconds:.3f}",
        "prefill_seconds": f"{stats.prefill_seconds:.3f}",
        "decode_seconds": f"{stats.decode_seconds:.3f}",
        "total_seconds": f"{summary.seconds:.3f}",
    }
    return "request " + " ".join(f"{name}={value}" for name, value in fields.items())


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
                "Raise --branches or --cache-capacity, lower --lookahead, or choose a closer --draft. "
                "--mode auto leaves ssd wherever another mode is faster.",
                *(100 * LOW_HIT_RATE, 100 * _rate(self._streak_start, hits, lookups), streak),
            )


def _rate(start: tuple[float, float], hits: float, lookups: float) -> float:
    return (hits - start[0]) / (lookups - start[1])
