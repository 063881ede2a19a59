"""The time of a simulation: the machine's own, less the pauses in which the real draft ran."""

import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

_BYTES = 8


class PausingClock:
    """Any number of processes may read it, and one may pause it.

    They share one number, so that a reader needs no lock. While the clock runs, it is the seconds of all pauses so far.
    During a pause it is the time at which the clock stands, negated.
    """

    def __init__(self, memory: memoryview | None = None) -> None:
        """Without `memory` that other processes map too, the clock works within this one."""
        self._shared = (memory or memoryview(bytearray(_BYTES))).cast("d")

    @classmethod
    def create(cls, file: Path) -> Self:
        file.write_bytes(bytes(_BYTES))
        return cls.open(file)

    @classmethod
    def open(cls, file: Path) -> Self:
        with file.open("r+b") as opened:
            return cls(memoryview(mmap.mmap(opened.fileno(), _BYTES)))

    def now(self) -> float:
        while (shared := self._shared[0]) >= 0:
            moment = time.perf_counter()
            if self._shared[0] == shared:  # Otherwise a pause has begun between the two readings.
                return moment - shared
        return -shared

    def wait_until(self, moment: float) -> None:
        while (seconds := moment - self.now()) > 0:
            time.sleep(seconds)

    @property
    def paused_seconds(self) -> float:
        shared = self._shared[0]
        return shared if shared >= 0 else time.perf_counter() + shared

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._shared[0] = -self.now()
        try:
            yield
        finally:
            self._shared[0] = self.paused_seconds
