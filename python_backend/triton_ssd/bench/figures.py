"""The arithmetic of a benchmark. Rates pool all runs: total over total, not a mean of ratios. None: nothing counted."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from triton_ssd.bench.contenders import Label, Run
from triton_ssd.bench.measure import Wave

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Work = tuple[int, float]  # tokens, and the seconds that they took

_UNKNOWN_DOUBT = 0.1  # for a ratio that has no error


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Speedup:
    ratio: float
    error: float | None  # its standard error over the prompts; None with only one wave of them

    @property
    def is_gain(self) -> bool:
        return self.ratio - self._doubt > 1

    @property
    def is_loss(self) -> bool:
        return self.ratio + self._doubt < 1

    @property
    def _doubt(self) -> float:
        return _UNKNOWN_DOUBT if self.error is None else 2 * self.error

    def __str__(self) -> str:
        return f"{self.ratio:.2f}" + ("" if self.error is None else f" ±{self.error:.2f}")


def decoding(runs: Sequence[Run]) -> Work:
    """While every run has its first tokens and none its last, which leaves prefill out."""
    start, end = max(run.arrivals[0] for run in runs), min(run.arrivals[-1] for run in runs)
    return sum(start < time <= end for run in runs for time in run.arrivals), max(0, end - start)


def whole(runs: Sequence[Run]) -> Work:
    """From the first request to the last token."""
    seconds = max(run.arrivals[-1] for run in runs) - min(run.started for run in runs)
    return sum(len(run.arrivals) for run in runs), seconds


def rate(work: Iterable[Work]) -> float | None:
    parts = list(work)
    return ratio(sum(tokens for tokens, _ in parts), sum(seconds for _, seconds in parts))


def speed(waves: Iterable[Wave], label: Label) -> float | None:
    """What contenders are ranked by. Several clients may never all decode at once, so for them it is the total."""
    return rate((decoding if len(wave.jobs) == 1 else whole)(wave.runs[label]) for wave in waves)


def speedup(waves: Sequence[Wave], label: Label, baseline: Label) -> Speedup | None:
    """The error is the jackknife's: it comes from leaving out each wave of prompts in turn, with all its repeats."""

    def over(some: Sequence[Wave]) -> float | None:
        return ratio(speed(some, label) or 0, speed(some, baseline) or 0)

    if not (pooled := over(waves)):
        return None
    firsts = {wave.jobs[0].seed for wave in waves}
    parts = [part for first in firsts if (part := over([wave for wave in waves if wave.jobs[0].seed != first]))]
    return Speedup(pooled, statistics.pstdev(parts) * math.sqrt(len(parts) - 1) if len(parts) > 1 else None)


def percentiles(values: Sequence[float]) -> Percentiles | None:
    return Percentiles(*np.percentile(values, (50, 90, 99)).tolist()) if values else None


def total(records: Iterable[object], name: str) -> float:
    return float(sum(getattr(record, name) for record in records))


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
