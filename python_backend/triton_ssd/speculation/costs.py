"""The cost model: what a pass takes by its rows, measured while serving."""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from itertools import accumulate
from statistics import median, median_low
from typing import NamedTuple, Self

MEMORY = 512  # rounds
_FIRST_MEMORY = 24  # rounds, for the very first times: a server that has just started is often slow
_SAMPLES = 7  # the latest, of each size
_EXACT_ROWS = 8  # Up to here, each count of rows is a size of its own. On a CPU, the curve bends below it.
_SURPRISE = 1.3
_FIRST_REACH = 6  # rows that are hoped to take no longer than one, until something is measured

Point = tuple[float, float]  # rows and seconds


class Curve(NamedTuple):
    """Convex, and straight between its points. Past the last, the seconds go in proportion to the rows."""

    rows: tuple[float, ...]  # from 0
    seconds: tuple[float, ...]

    @property
    def reach(self) -> float:
        return self.rows[-1]

    def __call__(self, rows: float) -> float:
        before = bisect_right(self.rows, rows) - 1
        return self.seconds[before] + self.slope(rows) * (rows - self.rows[before])

    def slope(self, rows: float) -> float:
        """The seconds that a further row adds."""
        if (after := bisect_right(self.rows, rows)) == len(self.rows):
            return self.seconds[-1] / self.reach
        return (self.seconds[after] - self.seconds[after - 1]) / (self.rows[after] - self.rows[after - 1])

    def times(self, factor: float) -> Self:
        return self._replace(seconds=tuple(factor * seconds for seconds in self.seconds))

    @classmethod
    def through(cls, points: list[Point]) -> Self:
        """The slopes at the ends are trusted down to no rows and up to twice the most, so new sizes get tried."""
        rows = [each for each, _ in points]
        least = list(accumulate((seconds for _, seconds in reversed(points)), min))[::-1]  # Fewer are never slower.
        hull = _lower_hull(list(zip(rows, least, strict=True)))
        (first, shortest), (last, longest) = hull[0], hull[-1]
        start = 0, max(shortest - _slope(*hull[:2]) * first, shortest / 100)
        end = 2 * last, longest + min(_slope(*hull[-2:]) * last, longest)
        return cls(*zip(start, *hull, end, strict=True))


def _lower_hull(points: list[Point]) -> list[Point]:
    """A size that has had bad luck would otherwise never be tried again."""
    hull: list[Point] = []
    for point in points:
        while len(hull) > 1 and _slope(*hull[-2:]) >= _slope(hull[-1], point):
            hull.pop()
        hull.append(point)
    return hull


def _slope(left: Point, right: Point | None = None) -> float:
    return (right[1] - left[1]) / (right[0] - left[0]) if right else 0.0


def _size(rows: float) -> int:
    """Two for each doubling."""
    return round(rows if rows < _EXACT_ROWS else _EXACT_ROWS + 2 * math.log2(rows / _EXACT_ROWS))


class _Sample(NamedTuple):
    rows: float
    seconds: float
    overlapped: bool
    stale: int  # from this round on


class Cost:
    """Of one model's passes. `now` counts rounds."""

    def __init__(self, hope: float) -> None:
        """`hope` is the seconds of a pass until one is measured."""
        self.alone = self.overlapped = self._hope = Curve.through([(_FIRST_REACH / 2, hope)])
        self._samples = defaultdict[int, deque[_Sample]](lambda: deque(maxlen=_SAMPLES))  # by size
        self.surprised = False  # by a time since the latest fit
        self._latest: _Sample | None = None
        # How much slower it is while the other model works, as where they share a device. Each is from two passes
        # in a row, one of each kind, so a machine whose speed drifts does not mislead.
        self._slowdowns = deque[float](maxlen=_SAMPLES)

    @property
    def is_measured(self) -> bool:
        return self.alone is not self._hope

    def add(self, rows: float, seconds: float, overlapped: bool, now: int) -> None:
        sample = _Sample(rows, max(seconds, 1e-6), overlapped, now + min(MEMORY, _FIRST_MEMORY + 2 * now))
        self._samples[_size(rows)].append(sample)
        expected = (self.overlapped if overlapped else self.alone)(rows)
        self.surprised |= not 1 / _SURPRISE < seconds / expected < _SURPRISE
        if (before := self._latest) and before.overlapped != overlapped and self.is_measured:
            change = sample.seconds / self.alone(rows) / (before.seconds / self.alone(before.rows))
            self._slowdowns.append(change if overlapped else 1 / change)
        self._latest = sample

    def fit(self, now: int) -> None:
        """A point for each size with two fresh samples or more. One could be a hiccup."""
        slowdown, points = max(1.0, median(self._slowdowns or [1.0])), []
        for _, samples in sorted(self._samples.items()):
            fresh = [(each.seconds / slowdown**each.overlapped, each.rows) for each in samples if now < each.stale]
            if len(fresh) > 1:
                points.append(median_low(fresh)[::-1])
        self.alone = Curve.through(points) if points else self._hope
        self.overlapped, self.surprised = self.alone.times(slowdown), False
