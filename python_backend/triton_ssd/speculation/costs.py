"""The cost model: what a pass takes by its rows, measured while serving."""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from itertools import accumulate
from statistics import median_low
from typing import NamedTuple, Self

# These were chosen by hand. In `benchmarks/rounds/sweep.py`, about half or twice any of them moves no case of `auto` by
# more than 7%, where the noise of a run alone is about 4%.
MEMORY = 512  # the rounds after which a measured time expires
_FIRST_MEMORY = 24  # The very first times expire sooner, since a server that has just started is often slow.
_SAMPLES = 7  # A size's time is the median of this many of its latest.
_EXACT_ROWS = 8  # Up to here, each count of rows is a size of its own. On a CPU, the curve bends below it.
_FIRST_ROWS = 6  # Until something is measured, this many rows count as taking no longer than one.
_FIT_ROUNDS = 16  # To spare the host, a curve is fitted again only after this many rounds, or for a new size.
_AVERAGE_ROUNDS = 24  # the span of a moving average

_STALL = 4  # Rounds of one kind differ by less than this factor, so a longer one means that the machine stalled.

Point = tuple[float, float]  # rows and seconds


class Average(NamedTuple):
    """A moving average. The first sample replaces a value that has no samples yet."""

    value: float = 0.0
    samples: int = 0

    def add(self, sample: float) -> Self:
        samples = min(self.samples + 1, _AVERAGE_ROUNDS)
        return type(self)(self.value + (sample - self.value) / samples, samples)

    def add_time(self, sample: float) -> Self:
        """Add a time, but cap it, since one stall of the machine would outweigh all other samples."""
        return self.add(min(sample, _STALL * self.value))


class Curve(NamedTuple):
    """The seconds of a pass by its rows: convex, piecewise linear, and proportional to the rows past its last point."""

    rows: tuple[float, ...]  # from 0
    seconds: tuple[float, ...]

    @property
    def most_rows(self) -> float:
        """The most rows for which the curve rests on measurements."""
        return self.rows[-1]

    def __call__(self, rows: float) -> float:
        before = bisect_right(self.rows, rows) - 1
        return self.seconds[before] + self.slope(rows) * (rows - self.rows[before])

    def slope(self, rows: float) -> float:
        """The seconds that a further row adds."""
        if (after := bisect_right(self.rows, rows)) == len(self.rows):
            return self.seconds[-1] / self.most_rows
        return (self.seconds[after] - self.seconds[after - 1]) / (self.rows[after] - self.rows[after - 1])

    def rows_within(self, seconds: float) -> int:
        """The most rows that take no longer than that, up to `most_rows`."""
        return bisect_right(range(1, int(self.most_rows) + 1), seconds, key=self.__call__)

    @classmethod
    def through(cls, points: list[Point]) -> Self:
        """Fit a curve to points that are sorted by their rows.

        It keeps its first slope down to no rows, and its last up to twice the most, so that new sizes get tried.
        """
        rows, seconds = zip(*points, strict=True)
        rising = list(accumulate(reversed(seconds), min))[::-1]  # Fewer rows are never slower than more.
        hull = _lower_hull(list(zip(rows, rising, strict=True)))
        (first, shortest), (last, longest) = hull[0], hull[-1]
        start = 0, max(shortest - _slope(*hull[:2]) * first, shortest / 100)
        end = 2 * last, longest + min(_slope(*hull[-2:]) * last, longest)
        return cls(*zip(start, *hull, end, strict=True))


def _lower_hull(points: list[Point]) -> list[Point]:
    """The convex hull from below. A size whose times were high by bad luck would otherwise never be tried again."""
    hull: list[Point] = []
    for point in points:
        while len(hull) > 1 and _slope(*hull[-2:]) >= _slope(hull[-1], point):
            hull.pop()
        hull.append(point)
    return hull


def _slope(left: Point, right: Point | None = None) -> float:
    return (right[1] - left[1]) / (right[0] - left[0]) if right else 0.0


def size_class(rows: float) -> int:
    """Sizes of one class share their measurements. There are two classes for each doubling."""
    return round(rows if rows < _EXACT_ROWS else _EXACT_ROWS + 2 * math.log2(rows / _EXACT_ROWS))


class _Sample(NamedTuple):
    rows: float
    seconds: float
    expiry: int  # the round from which it is stale


class _Measurements:
    def __init__(self) -> None:
        self.curve: Curve | None = None
        self._samples = defaultdict[int, deque[_Sample]](lambda: deque(maxlen=_SAMPLES))  # by size class
        self._fitted: set[int] = set()  # the size classes that gave the curve a point
        self._next_fit = 0

    def add(self, rows: float, seconds: float, now: int) -> None:
        lifetime = min(MEMORY, _FIRST_MEMORY + 2 * now)
        size = size_class(rows)
        self._samples[size].append(_Sample(rows, max(seconds, 1e-6), now + lifetime))
        if size not in self._fitted:
            self._next_fit = now

    def refresh(self, now: int) -> None:
        """Fit the curve again, if that is due. A size needs two fresh samples, since one may be an outlier."""
        if now < self._next_fit:
            return
        points = {}
        for size, samples in sorted(self._samples.items()):
            fresh = [(each.seconds, each.rows) for each in samples if now < each.expiry]
            if len(fresh) > 1:
                seconds, rows = median_low(fresh)
                points[size] = rows, seconds
        self.curve = Curve.through(list(points.values())) if points else None
        self._fitted = set(points)
        self._next_fit = now + _FIT_ROUNDS


class Cost:
    """What one model's passes take, alone and while the other model works. `now` counts rounds.

    The two differ where the models share a device, and not by one factor, so each has a curve of its own.
    """

    def __init__(self, prior_seconds: float) -> None:
        self._prior = Curve.through([(_FIRST_ROWS / 2, prior_seconds)])
        self._measurements = {False: _Measurements(), True: _Measurements()}  # by whether they overlapped

    @property
    def is_measured(self) -> bool:
        return any(each.curve for each in self._measurements.values())

    @property
    def most_rows(self) -> int:
        return int(max(self.curve(overlapped=False).most_rows, self.curve(overlapped=True).most_rows))

    def curve(self, overlapped: bool) -> Curve:
        """Until such passes are measured, the other kind stands in for them."""
        return self._measurements[overlapped].curve or self._measurements[not overlapped].curve or self._prior

    def add(self, rows: float, seconds: float, overlapped: bool, now: int) -> None:
        self._measurements[overlapped].add(rows, seconds, now)

    def refresh(self, now: int) -> None:
        for each in self._measurements.values():
            each.refresh(now)


class Costs:
    """All times that the policy measures. The draft's count as small until they are known, so that it gets tried."""

    def __init__(self) -> None:
        self.verification = Cost(prior_seconds=1e-2)
        self.step = Cost(prior_seconds=1e-4)
        self.call_seconds = self.call_ahead_seconds = 0.0  # See `Prices`.
        # A call's overhead has no rows. As a pass of one row, it gets the same medians and expiry.
        self._call, self._call_ahead = Cost(prior_seconds=0.0), Cost(prior_seconds=0.0)
        self._now = 0

    def learn_verification(self, rows: int, seconds: float, overlapped: bool) -> None:
        """Add the time of a verification, which also counts a round."""
        self.verification.add(rows, seconds, overlapped, self._now)
        self._now += 1
        for cost in (self.verification, self.step, self._call, self._call_ahead):
            cost.refresh(self._now)
        self.call_seconds = self._call.curve(overlapped=False)(1)
        self.call_ahead_seconds = self._call_ahead.curve(overlapped=True)(1)

    def learn_steps(self, rows: int, steps: int, pass_seconds: float, seconds: float, overlapped: bool) -> None:
        """Add the times of a call to the draft. `rows` and both times are totals over its steps."""
        self.step.add(rows / steps, pass_seconds / steps, overlapped, self._now)
        if overlapped:
            self._call_ahead.add(1, seconds - pass_seconds, overlapped, self._now)
        else:
            self._call.add(1, (seconds - pass_seconds) / steps, overlapped, self._now)
