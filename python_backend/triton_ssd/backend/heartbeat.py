"""Tells `serve` that a model is not stuck."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from triton_ssd.deploy.vitals import Vitals

_BEAT_SECONDS = 0.2


class Heartbeat:
    """Beats unless some call has lasted since the previous beat. So a long queue is no hang, but a long call is."""

    def __init__(self, vitals: Vitals, model: str, before_beat: Callable[[], None]) -> None:
        self._vitals, self._model, self._before_beat = vitals, model, before_beat
        self._calls: set[object] = set()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()

    @contextmanager
    def working(self) -> Iterator[None]:
        self._calls.add(call := object())
        try:
            yield
        finally:
            self._calls.remove(call)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _beat(self) -> None:
        calls: set[object] = set()
        while not self._stopped.wait(_BEAT_SECONDS):
            self._before_beat()
            earlier, calls = calls, self._calls.copy()
            if not earlier & calls:
                self._vitals.beat(self._model)
