"""The policy: from what is measured to the prices of a round, in tokens, and to the mode of `auto`."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

from triton_ssd.speculation.config import DEFAULT_LOOKAHEAD, Mode
from triton_ssd.speculation.costs import MEMORY, Cost, Curve
from triton_ssd.speculation.messages import Tokens
from triton_ssd.speculation.scoring import Calibration, MatchRates
from triton_ssd.speculation.tree import Tree

_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_HALF_COVER = 6  # So many nodes in each draft step, for each sequence, cover half of the outcomes.
_MARGIN = 1.02  # what a mode must gain over a simpler one
_CLEAR_LEAD = 1.2  # of `sd` over `ssd` or the other way round, after which the other is tried less often
_FIRST_ROUNDS = 5  # in which the models take turns, so that each is first measured alone
_PACE_ROUNDS = 24  # that the current speed is averaged over
_FORGIVING_ROUNDS = 4096  # after which a draft that has been left idle is trusted almost as at the start
_FIT_ROUNDS = 16  # between two fits of the costs, unless a time is far off


class Estimate(NamedTuple):
    """For a batch of one size, if each sequence had a chain of the usual acceptance."""

    batch: int
    acceptance: float
    speeds: dict[Mode, float]  # tokens a second
    lookahead: int  # of the best mode's chain
    width: int  # of a draft step during a verification
    measured: bool

    @property
    def mode(self) -> Mode:
        return _best(self.speeds)

    def __str__(self) -> str:
        speeds = ", ".join(f"{mode} {speed:.1f}" for mode, speed in self.speeds.items())
        parts = [str(self.mode), *[f"lookahead about {self.lookahead}"] * bool(self.lookahead)]
        parts += [f"{self.width} branches"] * (self.mode == Mode.SSD)
        reasons = f"batch {self.batch}, acceptance {self.acceptance:.2f}; expected tokens/s: "
        return f"{', '.join(parts)} ({reasons}{speeds if self.measured else 'not measured'})"


class Plan(NamedTuple):
    """For one round. Any time has a price: the tokens that the batch would get in it at its current speed."""

    estimate: Estimate
    modes: dict[Mode, Mode]  # what each mode that a request has set comes to
    speed: float  # tokens a second
    cutoff: float  # the usual score of the best node that is not proposed
    verification: Curve
    step: Curve  # while the target waits
    step_ahead: Curve  # while it verifies
    call_seconds: float  # what a call to the draft takes beyond its steps
    calibration: Calibration  # for a new sequence
    match_rates: MatchRates

    @property
    def mode(self) -> Mode:
        """Of the batch as a whole."""
        return _busiest(self.modes.values())


@dataclass
class _Pace:
    """Fading averages over the rounds of one batch size and mode."""

    tokens: float
    seconds: float
    cutoff: float = 0.0

    def add(self, tokens: int, seconds: float, cutoff: float) -> None:
        self.tokens += (tokens - self.tokens) / _PACE_ROUNDS
        self.seconds += (min(seconds, 8 * self.seconds) - self.seconds) / _PACE_ROUNDS  # A stall says nothing.
        self.cutoff += (cutoff - self.cutoff) / _PACE_ROUNDS


class Policy:
    """The pipeline reports what happens, and asks for a plan in every round."""

    def __init__(self, capacity: int) -> None:
        self._calibration, self._match_rates = Calibration(), MatchRates()
        self._capacity = capacity
        self._verification, self._step = Cost(hope=1e-2), Cost(hope=1e-4)
        self._calls = deque([0.0], maxlen=7)
        self._estimates: dict[tuple[int, bool], Estimate] = {}
        self._paces: dict[tuple[int, Mode], _Pace] = {}
        self._rounds, self._next_trial = 0, 2 * _FIRST_ROUNDS

    def plan(self, batch: int, wanted: Collection[Mode], has_draft: bool) -> Plan:
        if not (estimate := self._estimates.get((batch, has_draft))):
            estimate = self._estimates[batch, has_draft] = self._estimate(
                batch, has_draft, self._verification.overlapped
            )
        modes = {mode: mode if has_draft else Mode.AR for mode in wanted}
        if has_draft and Mode.AUTO in modes:
            modes[Mode.AUTO] = self._on_trial(estimate) or estimate.mode
        mode = _busiest(modes.values())
        verification = self._verification.overlapped if mode == Mode.SSD else self._verification.alone
        pace = self._paces.get((batch, mode))
        speed, cutoff = (pace.tokens / pace.seconds, pace.cutoff) if pace else (estimate.speeds[mode], 0.0)
        costs = verification, self._step.alone, self._step.overlapped, median_low(self._calls)
        return Plan(estimate, modes, speed, cutoff, *costs, self._calibration, self._match_rates)

    def verified(self, rows: int, seconds: float, overlapped: bool) -> None:
        self._verification.add(rows, seconds, overlapped, self._rounds)

    def drafted(self, rows: int, steps: int, pass_seconds: float, seconds: float, overlapped: bool) -> None:
        self._step.add(rows / steps, pass_seconds / steps, overlapped, self._rounds)
        self._calls.append(max(0.0, seconds - pass_seconds))

    def judged(self, tree: Tree, tokens: Tokens) -> None:
        """The target has picked these tokens from the tree's root on."""
        self._calibration = tree.calibrate(self._calibration, tokens)
        self._match_rates = tree.rate_match(self._match_rates, tokens)

    def round_ended(self, plan: Plan, tokens: int, seconds: float, cutoff: float) -> None:
        """One in which every sequence was decoding."""
        if plan.estimate.measured:
            usual = plan.verification(plan.estimate.batch)
            pace = self._paces.setdefault((plan.estimate.batch, plan.mode), _Pace(plan.speed * usual, usual))
            pace.add(tokens, seconds, cutoff)
        self._rounds += 1
        self._calibration = self._calibration.faded(1 / _FORGIVING_ROUNDS)
        if self._rounds % _FIT_ROUNDS == 0 or self._verification.surprised or self._step.surprised:
            self._verification.fit(self._rounds)
            self._step.fit(self._rounds)
            self._estimates.clear()

    def _on_trial(self, estimate: Estimate) -> Mode | None:
        """Only a change of mode shows how the models slow each other. It takes one round, and grows ever rarer."""
        if self._rounds < self._next_trial:
            return Mode.SD if self._rounds < _FIRST_ROUNDS else None
        slower, faster = sorted(estimate.speeds[mode] for mode in (Mode.SD, Mode.SSD))
        pause = 2 * self._rounds if faster > _CLEAR_LEAD * slower else self._rounds // 2
        self._next_trial = self._rounds + min(MEMORY, 2 + pause)
        if estimate.mode == Mode.SSD:
            return Mode.SD
        return Mode.SSD if self._estimate(estimate.batch, True, self._verification.alone).mode == Mode.SSD else None

    def _estimate(self, batch: int, has_draft: bool, overlapped: Curve) -> Estimate:
        """`ssd` is `sd` with a verification that may be slower, and with no wait after a hit."""
        alone, acceptance = self._verification.alone, self._calibration.acceptance
        width = self._width(batch, overlapped(batch))
        call, step = median_low(self._calls), self._step.alone(batch)

        def best(verification: Curve, waiting: float) -> tuple[float, int]:
            def speed(depth: int) -> float:
                tokens = batch * (1 - acceptance ** (depth + 1)) / (1 - acceptance)
                return tokens / (verification(batch * (depth + 1)) + waiting * (call + depth * step))

            return max((speed(depth), depth) for depth in range(1, DEFAULT_LOOKAHEAD + 1))

        options = {Mode.AR: (batch / alone(batch), 0)}
        if has_draft:
            options |= {Mode.SD: best(alone, 1.0), Mode.SSD: best(overlapped, 1 - _cover(width, batch))}
        speeds = {mode: speed for mode, (speed, _) in options.items()}
        return Estimate(batch, acceptance, speeds, options[_best(speeds)][1], width, self._verification.is_measured)

    def _width(self, batch: int, seconds: float) -> int:
        """A wider step covers more outcomes, and leaves time for fewer steps."""
        step = self._step.overlapped
        widths = {min(width, self._capacity, int(step.reach)) for width in _WIDTHS}
        return max(
            sorted(widths), key=lambda width: min(seconds / step(width), DEFAULT_LOOKAHEAD) * _cover(width, batch)
        )


def _cover(width: int, batch: int) -> float:
    return width / (width + _HALF_COVER * batch)


def _best(speeds: dict[Mode, float]) -> Mode:
    return max((speed / _MARGIN**rank, mode) for rank, (mode, speed) in enumerate(speeds.items()))[1]


def _busiest(modes: Collection[Mode]) -> Mode:
    return Mode.SSD if Mode.SSD in modes else Mode.SD if Mode.SD in modes else Mode.AR
