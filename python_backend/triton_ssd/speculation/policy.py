"""The policy learns from every round. From that it gives the next one its mode and its prices."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from triton_ssd.speculation.auto import Auto, Forecast, Round, Workload
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.costs import Average, Costs, size_class
from triton_ssd.speculation.paths import Tokens
from triton_ssd.speculation.prices import Prices
from triton_ssd.speculation.sources import AcceptanceRate, Calibration, Weights
from triton_ssd.speculation.tree import Tree

# After so many rounds, a draft that was given up is trusted almost as at the start. It was chosen by hand: with it, a
# useless draft costs about 1% on a modelled CPU.
_FORGIVING_ROUNDS = 4096
# Under a load that leaves the draft idle, time is priced so many times higher, and only lookup's surest nodes get rows.
# The others barely pay, and they delay all requests for the sake of one. In modelled waves of 8 clients on two cores,
# they cost 5% without this, and 2 to 3% at any value from 1.2 to 1.5.
_HEAVY_LOAD_MARKUP = 1.3
_MOST_TENANTS = 4096  # This only bounds the memory. One that is forgotten starts from the priors again.


class RoundPlan(NamedTuple):
    work: Workload
    mode: Mode  # This is the busiest of the sequences' modes,
    modes: dict[Mode, Mode]  # and these are what each mode that a request has set comes to.
    prices: Prices
    forecast: Forecast


class _Usual(NamedTuple):
    """The latest rounds of one mode and batch size. The tokens are for each sequence."""

    tokens: Average
    seconds: Average
    cutoff: Average = Average()

    def add(self, latest: Round) -> Self:
        tokens = self.tokens.add(latest.tokens / latest.batch)
        return type(self)(tokens, self.seconds.add_time(latest.seconds), self.cutoff.add(latest.cutoff))


class Policy:
    """`plan` runs between two passes, while the models are idle. So it mostly returns what `learn_round` prepared."""

    def __init__(self, capacity: int) -> None:
        """A draft step may have `capacity` rows."""
        self.costs = Costs()
        # How often a source holds depends on a tenant's texts, so each has its own. The latest to learn comes last.
        self._weights: dict[str, dict[str, Weights]] = {}
        self._acceptance = AcceptanceRate()  # It is of all tenants, since it decides the mode of the batch.
        self._capacity = capacity
        self._auto = Auto(self.costs)
        self._usual: dict[tuple[int, Mode], _Usual] = {}  # The keys are the batch's size class and the mode.
        self._work: Workload | None = None  # This is the latest round's.
        self._prepared: RoundPlan | None = None

    def plan(self, work: Workload) -> RoundPlan:
        plan, self._prepared, self._work = self._prepared, None, work
        if plan is None or not work.continues(plan.work):
            plan = self._new_plan(work)
        if trial := self._auto.start_trial(work, plan.forecast):
            # A trial keeps the prices, so that its verification is about as large as those that it is compared with.
            modes = plan.modes | {Mode.AUTO: trial}
            return plan._replace(mode=_busiest(modes.values()), modes=modes)
        return plan

    def calibration(self, tenant: str) -> Calibration:
        """What a new request of this tenant starts from."""
        return Calibration(self._weights.get(tenant, {}), self._acceptance)

    def learn_picks(self, tenant: str, tree: Tree, tokens: Tokens) -> None:
        """The target has picked these tokens from the tree's root on."""
        weights, self._acceptance = tree.teach(self.calibration(tenant), tokens)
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
        self._prepared = self._work and self._new_plan(self._work)

    def _learn_throughput(self, forecast: Forecast, latest: Round) -> None:
        """The forecast counts as a first round, since the tokens of a single real one are mostly luck."""
        key = size_class(latest.batch), latest.mode
        if key not in self._usual:
            seconds = self.costs.verification.curve(latest.overlapped)(latest.rows)
            tokens = forecast.throughput(latest.mode) * seconds / latest.batch
            self._usual[key] = _Usual(Average(tokens, samples=1), Average(seconds, samples=1))
        self._usual[key] = self._usual[key].add(latest)

    def _new_plan(self, work: Workload) -> RoundPlan:
        width = min(self._capacity, max(work.batch, self.costs.step.most_rows))
        forecast = self._auto.forecast(work, self._acceptance.rate, width)
        modes = {mode: mode if work.has_draft else Mode.AR for mode in work.modes}
        if Mode.AUTO in modes:
            modes[Mode.AUTO] = forecast.mode
        mode = _busiest(modes.values())
        return RoundPlan(work, mode, modes, self._prices(work, mode, forecast), forecast)

    def _prices(self, work: Workload, mode: Mode, forecast: Forecast) -> Prices:
        throughput, cutoff = forecast.throughput(mode), 0.0
        if usual := self._usual.get((size_class(work.batch), mode)):
            throughput, cutoff = work.batch * usual.tokens.value / usual.seconds.value, usual.cutoff.value
        if mode == Mode.AR and work.has_draft:
            throughput *= _HEAVY_LOAD_MARKUP

        verification = self.costs.verification.curve(overlapped=mode == Mode.SSD)
        # Empty trees leave no node out, but a new node must still pay for its row.
        cutoff = max(cutoff, throughput * verification.slope(work.batch))
        step, step_ahead = self.costs.step.curve(overlapped=False), self.costs.step.curve(overlapped=True)
        calls = self.costs.call_seconds, self.costs.call_ahead_seconds
        return Prices(throughput, cutoff, verification, step, step_ahead, *calls, forecast.width)


def _busiest(modes: Iterable[Mode]) -> Mode:
    return max(modes, key=(Mode.AR, Mode.SD, Mode.SSD).index)
