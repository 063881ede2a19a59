"""`auto` picks the mode that should be fastest for a batch of the current size.

    speed = tokens / (verification_seconds * slowdown * (1 + bubble))

The tokens and the verification are those of the latest real trees, so all modes are judged on the same text. The modes
differ in the other two terms. In `ssd` the draft may slow the target down, as it does on a shared device. The bubble
is the time for which the target waits for the draft, over that of its verification, and `ssd` shortens it.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.costs import MEMORY, Cost

_MARGIN = 1.02  # A mode must be so many times as fast as a simpler one.
_FIRST_ROUNDS = 5  # The models take turns at first, so that each is measured alone.
_AVERAGE_ROUNDS = 24
_CLEAR_LEAD = 1.2  # After such a lead of `sd` over `ssd` or the other way round, the other is tried less often.
_TRIAL_ROUNDS = {Mode.SSD: 1, Mode.SD: 2}  # One round shows the slowdown, and only a second the bubble.


class Round(NamedTuple):
    """What a round gave, in which every sequence was decoding."""

    mode: Mode
    batch: int
    tokens: int
    rows: int
    depth: float  # This is the mean of the proposals' depths.
    cutoff: float
    seconds: float
    verification_seconds: float
    waited_seconds: float


class Forecast(NamedTuple):
    batch: int
    acceptance: float
    speeds: dict[Mode, float]  # They are in tokens a second, with the simplest mode first.
    lookahead: int  # This is the usual depth of a proposal,
    width: int  # and this the most rows in a draft step.
    measured: bool

    @property
    def mode(self) -> Mode:
        return max((speed / _MARGIN**rank, mode) for rank, (mode, speed) in enumerate(self.speeds.items()))[1]

    def __str__(self) -> str:
        choice = str(self.mode)
        if self.mode != Mode.AR:
            choice += f", lookahead about {self.lookahead}"
        if self.mode == Mode.SSD:
            choice += f", {self.width} branches"
        speeds = ", ".join(f"{mode} {speed:.1f}" for mode, speed in self.speeds.items())
        expected = speeds if self.measured else "not measured"
        return f"{choice} (batch {self.batch}, acceptance {self.acceptance:.2f}; expected tokens/s: {expected})"


@dataclass
class Average:
    """A moving average. After a pause it starts afresh, so that a short trial counts."""

    value: float = 0.0
    count: int = 0
    latest: int = 0  # This is the round of the latest sample.

    def add(self, sample: float, now: int) -> None:
        self.count = 1 if now - self.latest > _AVERAGE_ROUNDS else min(self.count + 1, _AVERAGE_ROUNDS)
        self.value += (sample - self.value) / self.count
        self.latest = now


@dataclass
class _Load:
    """What is known of batches within a factor of two. The first three are for each sequence, in `sd` and `ssd`."""

    tokens: Average = field(default_factory=Average)
    rows: Average = field(default_factory=Average)
    depth: Average = field(default_factory=Average)
    bubbles: dict[Mode, Average] = field(default_factory=lambda: {Mode.SD: Average(), Mode.SSD: Average()})
    slowdowns: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    overlapped: bool = False  # The latest rounds were in `ssd`, so that curve is the fresher one.


class Auto:
    def __init__(self, verification: Cost, step: Cost) -> None:
        self._verification, self._step = verification, step
        self._loads = defaultdict[int, _Load](_Load)
        self._previous: Round | None = None
        self._rounds = 0  # These are the rounds whose mode it chose.
        self._trial, self._trial_end, self._next_trial = Mode.SD, _FIRST_ROUNDS, 2 * _FIRST_ROUNDS

    def forecast(self, batch: int, acceptance: float, width: int, has_draft: bool) -> Forecast:
        load, slowdown = self._loads[batch.bit_length()], self._slowdown(batch)
        curve = self._verification.curve(load.overlapped)

        def alone(rows: float) -> float:
            return curve(rows) / (slowdown if load.overlapped else 1)

        speeds = {Mode.AR: batch / alone(batch)}
        if has_draft:
            # The least that trees could give is one drafted token for each sequence, from one step.
            tokens, seconds = batch * (1 + acceptance), alone(2 * batch)
            speeds[Mode.SD] = tokens / (seconds + self._step.curve(overlapped=False)(batch))
            speeds[Mode.SSD] = tokens / (seconds * slowdown)
        if has_draft and load.tokens.count and self._rounds - load.tokens.latest < MEMORY:
            tokens, seconds = batch * load.tokens.value, alone(batch * load.rows.value)
            for mode, factor in ((Mode.SD, 1), (Mode.SSD, slowdown)):
                speeds[mode] = max(speeds[mode], tokens / (seconds * factor * (1 + load.bubbles[mode].value)))
        lookahead = max(1, round(load.depth.value))
        return Forecast(batch, acceptance, speeds, lookahead, width, self._verification.is_measured)

    def choose(self, forecast: Forecast) -> Mode:
        """Only a change of mode shows how the models slow each other, so there are trials, which grow ever rarer."""
        mode, speeds = forecast.mode, forecast.speeds
        if Mode.SSD not in speeds:
            return mode
        unknown = mode == Mode.SSD and not self._loads[forecast.batch.bit_length()].slowdowns
        if self._rounds >= self._trial_end and (self._rounds >= self._next_trial or (unknown and self._overlapped)):
            slower, faster = sorted((speeds[Mode.SD], speeds[Mode.SSD]))
            pause = 2 * self._rounds if faster > _CLEAR_LEAD * slower else self._rounds // 2
            self._next_trial = self._rounds + min(MEMORY, 2 + pause)
            self._trial = Mode.SD if mode == Mode.SSD else Mode.SSD
            could_win = speeds[Mode.SSD] * self._slowdown(forecast.batch) > _MARGIN**2 * speeds[Mode.AR]
            self._trial_end = self._rounds + (_TRIAL_ROUNDS[self._trial] if could_win else 0)
        return self._trial if self._rounds < self._trial_end else mode

    def learn(self, latest: Round, chosen: bool) -> None:
        """Any round can show a slowdown. Trees count only if it has `chosen` the mode: others may be set up to lose."""
        previous, self._previous = self._previous, latest
        load, overlapped = self._loads[latest.batch.bit_length()], latest.mode == Mode.SSD
        if previous and previous.batch.bit_length() == latest.batch.bit_length():
            if (previous.mode == Mode.SSD) != overlapped and self._verification.is_measured:
                # Two passes in a row are compared, so a machine whose speed drifts does not mislead.
                curve = self._verification.curve(load.overlapped)
                before, after = (each.verification_seconds / curve(each.rows) for each in (previous, latest))
                load.slowdowns.append(after / before if overlapped else before / after)
            elif previous.mode == latest.mode and not (chosen and self._rounds < self._trial_end):
                load.overlapped = overlapped
            if chosen and previous.mode == latest.mode != Mode.AR:
                load.bubbles[latest.mode].add(latest.waited_seconds / latest.verification_seconds, self._rounds)
        if chosen and latest.mode != Mode.AR:
            load.tokens.add(latest.tokens / latest.batch, self._rounds)
            load.rows.add(latest.rows / latest.batch, self._rounds)
            load.depth.add(latest.depth, self._rounds)
        self._rounds += chosen

    @property
    def _overlapped(self) -> bool:
        return self._previous is not None and self._previous.mode == Mode.SSD

    def _slowdown(self, batch: int) -> float:
        """It is measured for this load, or else for the nearest."""
        known = [size for size, load in self._loads.items() if load.slowdowns]
        if not known:
            return 1.0
        nearest = min(known, key=lambda size: abs(size - batch.bit_length()))
        return max(1.0, median(self._loads[nearest].slowdowns))
