"""Carries what was recorded to the metrics port and the log, on a thread: each update waits for the server."""

import logging
import threading
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Protocol
from urllib.parse import quote

from triton_ssd.pipeline.telemetry import catalog
from triton_ssd.pipeline.telemetry.catalog import HITS, MISSES, Series
from triton_ssd.pipeline.telemetry.recorder import Recorder, Status, Summary
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.messages import KvUsage

logger = logging.getLogger(__name__)

LOW_HIT_RATE = 0.6
_WINDOW = 100  # the fewest outcomes over which a hit rate is judged
_PATIENCE = 300  # The warning comes after this many outcomes in a row of windows with a low rate.

INTERVAL_SECONDS = 0.25


def gauges(status: Status) -> dict[Series, float]:
    values: dict[Series, float] = {
        catalog.RUNNING(): status.running,
        catalog.WAITING(): status.waiting,
        catalog.BRANCHES(): status.expanded,
        catalog.DRAFT_UP(): int(not status.draft_down),
        catalog.TARGET_UP(): int(not status.target_down),
    }
    # A model that is down has no KV that a request could use, whatever its latest reply said.
    target_kv = KvUsage() if status.target_down else status.target_kv
    draft_kv = KvUsage() if status.draft_down else status.draft_kv
    for model, kv in (("target", target_kv), ("draft", draft_kv)):
        states = {"in_use": kv.in_use, "reusable": kv.reusable, "free": max(0, kv.total - kv.in_use - kv.reusable)}
        values |= {catalog.KV_TOKENS(model, state): tokens for state, tokens in states.items()}
        recent = {"in_use": kv.recent_in_use, "free": max(0, kv.recent_total - kv.recent_in_use)}
        values |= {catalog.KV_RECENT(model, state): tokens for state, tokens in recent.items()}
        values[catalog.KV_SEQUENCES(model)] = kv.sequences
    if forecast := status.forecast:
        branches = forecast.width if forecast.mode == Mode.SSD else 0
        controls = {"lookahead": forecast.lookahead, "branches": branches, "batch": forecast.batch}
        values |= {catalog.CHOSEN(control): value for control, value in controls.items()}
        for mode, speed in forecast.speeds.items():
            values[catalog.FORECAST(mode)] = speed if forecast.measured else 0.0
    return values


def request_line(ended_at: float, summary: Summary) -> str:
    stats = summary.stats
    fields = {
        "id": log_id(summary.label),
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
    return log_line("request", ended_at, fields)


def log_line(kind: str, at: float, fields: Mapping[str, object]) -> str:
    time = datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")
    return " ".join([kind, f"time={time}", *(f"{name}={value}" for name, value in fields.items())])


def log_id(label: str) -> str:
    """Escape a client's label, so that it cannot pass for another field, another line or an error in the log."""
    return quote(label, safe="/:", errors="replace") or "-"


class HitRateWatch:
    def __init__(self) -> None:
        self._hits = self._outcomes = 0.0  # the totals at the start of the window
        self._low_hits = self._low_outcomes = 0.0  # those of the latest windows in a row that had a low rate
        self._warned = False

    def check(self, hits: float, outcomes: float) -> None:
        """Both are totals since the start."""
        new_hits, new_outcomes = hits - self._hits, outcomes - self._outcomes
        if self._warned or new_outcomes < _WINDOW:
            return
        self._hits, self._outcomes = hits, outcomes
        is_low = new_hits / new_outcomes < LOW_HIT_RATE
        self._low_hits = self._low_hits + new_hits if is_low else 0.0
        self._low_outcomes = self._low_outcomes + new_outcomes if is_low else 0.0
        if self._low_outcomes >= _PATIENCE:
            self._warned = True
            logger.warning(
                "the hit rate of the speculation cache stays under %.0f%%: it was %.0f%% over the last %d outcomes. "
                "Raise or leave out --branches and --cache-capacity, or choose a closer or faster --draft. "
                "A lower --lookahead and --proposal chain also hit more often, but give fewer tokens in a round. "
                "--mode auto leaves ssd wherever another mode is faster.",
                100 * LOW_HIT_RATE,
                100 * self._low_hits / self._low_outcomes,
                self._low_outcomes,
            )


class Instrument(Protocol):
    """One series on the metrics port. Its kind decides which of these it takes."""

    def increment(self, value: float, /) -> None: ...

    def set(self, value: float, /) -> None: ...

    def observe(self, value: float, /) -> None: ...


class Publisher:
    def __init__(
        self, recorder: Recorder, status: Callable[[], Status], instrument: Callable[[Series], Instrument]
    ) -> None:
        """`instrument` finds a series, and puts it on the port if it is new."""
        self._recorder, self._status, self._instrument = recorder, status, instrument
        self._sent: dict[Series, float] = {}
        self._watch = HitRateWatch()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)

    def start(self) -> None:
        """Every series is on the port when this returns, so that a query sees its first rise."""
        self.publish()
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def publish(self) -> None:
        for ended_at, summary in self._recorder.take_summaries():
            logger.info("%s", request_line(ended_at, summary))
        totals = self._recorder.totals()
        self._watch.check(totals[HITS()], totals[HITS()] + totals[MISSES()])
        for series, value in gauges(self._status()).items():
            if value != self._sent.get(series):
                self._instrument(series).set(value)
                self._sent[series] = value
        for series, total in totals.items():
            if total > self._sent.get(series, -1):
                self._instrument(series).increment(total - self._sent.get(series, 0))
                self._sent[series] = total
        for metric, samples in self._recorder.take_samples().items():
            histogram = self._instrument(metric())
            for sample in samples:
                histogram.observe(sample)

    def _run(self) -> None:
        stopping = failing = False
        while not stopping:
            stopping = self._stopping.wait(INTERVAL_SECONDS)
            try:
                self.publish()
                failing = False
            except Exception:
                if not failing:
                    logger.exception("the metrics could not be updated")
                failing = True
