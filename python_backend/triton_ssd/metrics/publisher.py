"""Carries what was recorded to the metrics port and the log, on a thread: each update waits for the server."""

import logging
import threading
from collections.abc import Callable
from typing import Protocol

from triton_ssd.metrics.advice import HitRateWatch
from triton_ssd.metrics.catalog import HITS, MISSES, Series
from triton_ssd.metrics.gauges import gauges
from triton_ssd.metrics.log import request_line
from triton_ssd.metrics.recorder import Recorder
from triton_ssd.pipeline.observer import Status

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 0.25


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
        """Publishes what is left."""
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
