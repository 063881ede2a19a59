"""The policy learns from every round. From that it gives the next one its mode and its prices."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from triton_ssd.speculation.auto import Auto, Forecast, Round, Workload
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.costs import Average, Costs, size_class
from triton_ssd.speculation.prices import Prices
from triton_ssd.speculation.sources import AcceptanceRate, Calibration, Pick, Weights

# Over this many rounds, the acceptance rate drifts back to its prior, so a draft that was given up is tried again.
# It was chosen by hand: with it, a useless draft costs about 1% on a modelled CPU.
_FORGIVING_ROUNDS = 4096
# Under a load that leaves the draft idle, the price of time is raised by this factor, so that only lookup's likeliest
# nodes get rows. The others barely pay, and delay all requests for the sake of one. In modelled waves of 8 clients on
# two cores, they cost 5% without a markup, and 2 to 3% with any from 1.2 to 1.5.
_HEAVY_LOAD_MARKUP = 1.3
_MOST_TENANTS = 4096  # This bounds the memory. A tenant that is forgotten starts from the priors again.


class RoundPlan(NamedTuple):
    work: Workload
    modes: dict[Mode, Mode]  # for each mode that a request has set, the one that it runs in
    prices: Prices
    forecast: Forecast

    @property
    def mode(self) -> Mode:
        return _batch_mode(self.modes.values())


@dataclass
class _RoundAverages:
    """Moving averages over the rounds of one mode and batch size."""

    tokens: Average  # per sequence
    seconds: Average
    cutoff: Average


class Policy:
    """`plan` runs between two passes, while the models are idle. So it mostly returns what `learn_round` prepared."""

    def __init__(self, capacity: int) -> None:
        self.costs = Costs()
        # Each tenant has weights of its own, since they depend on its texts. The least recently used come first.
        self._weights: dict[str, dict[str, Weights]] = {}
        self._acceptance = AcceptanceRate()  # All tenants share it, since it decides the mode of the batch.
        self._capacity = capacity
        self._auto = Auto(self.costs)
        self._averages: dict[tuple[int, Mode], _RoundAverages] = {}  # by the batch's size class and the mode
        self._latest_work: Workload | None = None
        self._prepared: RoundPlan | None = None

    def plan(self, work: Workload) -> RoundPlan:
        plan, self._prepared = self._prepared, None
        self._latest_work = work
        if plan is None or not work.continues(plan.work):
            plan = self._new_plan(work)
        if trial := self._auto.start_trial(work, plan.forecast):
            # A trial keeps the prices, so that its verification is about as large as those that it is compared with.
            return plan._replace(modes=plan.modes | {Mode.AUTO: trial})
        return plan

    def calibration(self, tenant: str) -> Calibration:
        return Calibration(self._weights.get(tenant, {}), self._acceptance)

    def learn_picks(self, tenant: str, picks: list[Pick]) -> None:
        weights, self._acceptance = self.calibration(tenant).learn(picks)
        self._weights.pop(tenant, None)
        self._weights[tenant] = weights
        if len(self._weights) > _MOST_TENANTS:
            del self._weights[next(iter(self._weights))]

    def learn_round(self, plan: RoundPlan, latest: Round) -> None:
        self.costs.learn_verification(latest.rows, latest.verification_seconds, latest.overlapped)
        self._auto.learn(latest, chosen=plan.modes.get(Mode.AUTO) == latest.mode)
        if plan.forecast.measured:
            self._learn_throughput(plan.forecast, latest)
        self._acceptance = self._acceptance.forget(1 / _FORGIVING_ROUNDS)
        if self._latest_work:
            self._prepared = self._new_plan(self._latest_work)

    def _learn_throughput(self, forecast: Forecast, latest: Round) -> None:
        key = size_class(latest.batch), latest.mode
        if key not in self._averages:  # The forecast is the first sample, since one real round is mostly luck.
            seconds = self.costs.verification.curve(latest.overlapped)(latest.rows)
            tokens = forecast.throughput(latest.mode) * seconds / latest.batch
            self._averages[key] = _RoundAverages(Average(tokens, samples=1), Average(seconds, samples=1), Average())
        averages = self._averages[key]
        averages.tokens = averages.tokens.add(latest.tokens / latest.batch)
        averages.seconds = averages.seconds.add_time(latest.seconds)
        averages.cutoff = averages.cutoff.add(latest.cutoff)

    def _new_plan(self, work: Workload) -> RoundPlan:
        width = min(self._capacity, max(work.batch, self.costs.step.most_rows))
        forecast = self._auto.forecast(work, self._acceptance.rate, width)
        modes = {mode: mode if work.has_draft else Mode.AR for mode in work.modes}
        if Mode.AUTO in modes:
            modes[Mode.AUTO] = forecast.mode
        return RoundPlan(work, modes, self._prices(work, _batch_mode(modes.values()), forecast), forecast)

    def _prices(self, work: Workload, mode: Mode, forecast: Forecast) -> Prices:
        throughput, cutoff = forecast.throughput(mode), 0.0
        if averages := self._averages.get((size_class(work.batch), mode)):
            throughput = work.batch * averages.tokens.value / averages.seconds.value
            cutoff = averages.cutoff.value
        if mode == Mode.AR and work.has_draft:
            throughput *= _HEAVY_LOAD_MARKUP

        verification = self.costs.verification.curve(overlapped=mode == Mode.SSD)
        # Empty trees leave no node out, but a new node must still pay for its row.
        cutoff = max(cutoff, throughput * verification.slope(work.batch))
        step, step_ahead = self.costs.step.curve(overlapped=False), self.costs.step.curve(overlapped=True)
        call, call_ahead = self.costs.call_seconds, self.costs.call_ahead_seconds
        return Prices(throughput, cutoff, verification, step, step_ahead, call, call_ahead, forecast.width)


def _batch_mode(modes: Collection[Mode]) -> Mode:
    if Mode.SSD in modes:
        return Mode.SSD
    return Mode.SD if Mode.SD in modes else Mode.AR
