"""The policy learns from every round. From that it gives the next one its mode and its prices."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

from triton_ssd.speculation.auto import Auto, Forecast, Round
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.costs import Cost, size_class
from triton_ssd.speculation.paths import Tokens
from triton_ssd.speculation.prices import Prices
from triton_ssd.speculation.sources import Calibration
from triton_ssd.speculation.tree import Tree

_AVERAGE_ROUNDS = 24  # The throughput is a moving average over about so many rounds.
_STALL = 8  # A round that takes more times the usual counts as only so many.
_FORGIVING_ROUNDS = 4096  # After so many, a draft that has been left idle is trusted almost as at the start.


class RoundPlan(NamedTuple):
    mode: Mode  # This is the busiest of the sequences' modes,
    modes: dict[Mode, Mode]  # and these are what each mode that a request has set comes to.
    prices: Prices
    forecast: Forecast
    calibration: Calibration  # A new request starts from this.


@dataclass
class _Throughput:
    """Moving averages over the rounds of one mode and batch size. The tokens are for each sequence."""

    tokens: float
    seconds: float
    cutoff: float = 0.0
    count: int = 1

    def add(self, latest: Round) -> None:
        self.count = min(self.count + 1, _AVERAGE_ROUNDS)
        self.tokens += (latest.tokens / latest.batch - self.tokens) / self.count
        self.seconds += (min(latest.seconds, _STALL * self.seconds) - self.seconds) / self.count
        self.cutoff += (latest.cutoff - self.cutoff) / self.count


class Policy:
    def __init__(self, capacity: int) -> None:
        """A draft step may have `capacity` rows."""
        self._calibration = Calibration()
        self._capacity = capacity
        self._verification, self._step = Cost(prior_seconds=1e-2), Cost(prior_seconds=1e-4)
        self._calls = deque([0.0], maxlen=7)  # These are the seconds of the latest calls beyond their steps.
        self._auto = Auto(self._verification, self._step)
        self._throughputs: dict[tuple[int, Mode], _Throughput] = {}
        self._rounds = 0

    def plan(self, batch: int, wanted: Collection[Mode], has_draft: bool) -> RoundPlan:
        step, step_ahead = self._step.curve(overlapped=False), self._step.curve(overlapped=True)
        width = min(self._capacity, max(batch, int(step.most_rows), int(step_ahead.most_rows)))
        forecast = self._auto.forecast(batch, self._calibration.acceptance, width, has_draft)
        modes = {mode: mode if has_draft else Mode.AR for mode in wanted}
        if Mode.AUTO in modes:
            modes[Mode.AUTO] = self._auto.choose(forecast)
        mode = max(modes.values(), key=list(Mode).index)
        throughput, cutoff = forecast.speeds[mode], 0.0
        if usual := self._throughputs.get((size_class(batch), mode)):
            throughput, cutoff = batch * usual.tokens / usual.seconds, usual.cutoff
        verification = self._verification.curve(overlapped=mode == Mode.SSD)
        prices = Prices(throughput, cutoff, verification, step, step_ahead, median_low(self._calls), width)
        return RoundPlan(mode, modes, prices, forecast, self._calibration)

    def learn_step(self, rows: int, steps: int, pass_seconds: float, seconds: float, overlapped: bool) -> None:
        """A call to the draft has expanded so many nodes in so many steps."""
        self._step.add(rows / steps, pass_seconds / steps, overlapped, self._rounds)
        self._calls.append(max(0.0, seconds - pass_seconds))

    def learn_picks(self, tree: Tree, tokens: Tokens) -> None:
        """The target has picked these tokens from the tree's root on."""
        self._calibration = tree.teach(self._calibration, tokens)

    def learn_round(self, plan: RoundPlan, latest: Round) -> None:
        self._verification.add(latest.rows, latest.verification_seconds, latest.mode == Mode.SSD, self._rounds)
        if plan.forecast.measured:
            seconds = plan.prices.verification(latest.batch)
            prior = _Throughput(plan.prices.throughput * seconds / latest.batch, seconds)
            self._throughputs.setdefault((size_class(latest.batch), latest.mode), prior).add(latest)
        self._auto.learn(latest, chosen=plan.modes.get(Mode.AUTO) == latest.mode)
        self._rounds += 1
        self._verification.refresh(self._rounds)
        self._step.refresh(self._rounds)
        self._calibration = self._calibration.forget(1 / _FORGIVING_ROUNDS)
