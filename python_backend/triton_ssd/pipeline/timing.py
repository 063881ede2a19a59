"""Where the time of the rounds goes."""

import time
from typing import NamedTuple


class Stopwatch:
    """A running total of seconds."""

    def __init__(self) -> None:
        self._total = 0.0
        self._started: float | None = None

    @property
    def seconds(self) -> float:
        return self._total + (0.0 if self._started is None else time.perf_counter() - self._started)

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        self._total, self._started = self.seconds, None

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


class Times(NamedTuple):
    """Running totals in seconds. Only the difference between two readings means something."""

    elapsed: float
    verifier_bubble: float  # with no call to the target in flight
    speculator_bubble: float  # with none to the draft
    overhead: float  # outside the models' passes

    def since(self, earlier: "Times") -> "Times":
        return Times(*(max(0.0, now - then) for now, then in zip(self, earlier, strict=True)))
