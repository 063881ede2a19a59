"""`auto` picks the mode that should be fastest for a batch of the current size.

    speed = tokens / (verification_seconds * slowdown * stretch)

    tokens, verification_seconds  What the latest real trees gave and took. `sd` and `ssd` share them, so that both are
                                  judged on the same text. `ar` gets one token for each row.
    slowdown                      How many times longer a verification takes while the draft works. It is 1 in `sd`.
    stretch                       How many times longer a round is than its verification, mostly by waits for the draft.

Only a change of mode shows the slowdown. So now and then there is a *trial*: one round of `sd` amid `ssd`, or the other
way round. `auto` then also forgets the stretch of the mode that it is not running. Whatever is unknown is estimated
optimistically, so a mode is tried if it could win, and dropped as soon as it is measured to lose.

The aim is the throughput of the whole batch, not the latency of its slowest request.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple, Self

from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.costs import MEMORY, Average, Costs

# The draft runs only if it should gain this factor. In modelled waves on two cores, 1.1 gives the same within 2%.
_MARGIN = 1.02
# Below this slowdown `ssd` is taken over `sd`, whatever their speeds seem to be, since the draft's free steps also make
# the trees better. In `benchmarks/rounds/sweep.py` that gains 10% at GPU times, and 1.4 gives the same.
_SMALL_SLOWDOWN = 1.2

# These were chosen by hand. In the sweep, about half or twice any of them moves no case by more than 7%.
_FIRST_TRIAL = 48  # the round of a load's first trial
_TRIAL_GROWTH = 3  # Each further trial comes after this many times as many rounds.
_COMPARED_ROUNDS = 3  # A verification is compared with this many before it.
_SLOWDOWNS = 5  # The slowdown is the median of this many comparisons. One trial gives up to four.


class Workload(NamedTuple):
    batch: int
    modes: Collection[Mode]  # those that its requests have set
    has_draft: bool
    prefills: bool  # whether the target is still prefilling a prompt
    backlog: int  # the tokens that the draft must prefill before it can work for the requests in `auto`
    tokens_left: int  # the tokens that those requests may still generate

    def continues(self, earlier: Self) -> bool:
        """Whether a plan for the earlier round suits this one too."""
        same_batch = self.batch == earlier.batch and self.modes == earlier.modes
        same_draft = self.has_draft == earlier.has_draft and bool(self.backlog) == bool(earlier.backlog)
        return same_batch and same_draft and not (self.prefills or earlier.prefills)


class Round(NamedTuple):
    """The measurements of a round in which every sequence was decoding."""

    mode: Mode
    batch: int
    tokens: int
    rows: int
    depth: float  # the mean of the proposals' depths
    cutoff: float
    seconds: float
    verification_seconds: float

    @property
    def overlapped(self) -> bool:
        return self.mode == Mode.SSD


class Forecast(NamedTuple):
    mode: Mode
    speeds: dict[Mode, float]  # in tokens a second
    measured: bool  # Until a pass has been timed, the speeds rest on priors.
    batch: int
    acceptance: float
    lookahead: int  # the usual depth of a proposal
    width: int  # the most rows in a draft step

    def throughput(self, mode: Mode) -> float:
        """The tokens a second to expect of a round in this mode. No mode drafts where that gives fewer than `ar`."""
        return max(self.speeds[mode], self.speeds[Mode.AR])

    def __str__(self) -> str:
        choice = str(self.mode)
        if self.mode != Mode.AR:
            choice += f", lookahead about {self.lookahead}"
        if self.mode == Mode.SSD:
            choice += f", {self.width} branches"
        speeds = ", ".join(f"{mode} {speed:.1f}" for mode, speed in self.speeds.items())
        expected = speeds if self.measured else "not measured"
        return f"{choice} (batch {self.batch}, acceptance {self.acceptance:.2f}; expected tokens/s: {expected})"


_UNKNOWN = Average(1.0)


@dataclass
class _Load:
    """What is known of batches whose sizes lie within a factor of two."""

    tokens: Average = _UNKNOWN  # This and the next two are per sequence, over the proposals in `sd` and `ssd`.
    rows: Average = _UNKNOWN
    depth: Average = _UNKNOWN
    stretches: dict[Mode, Average] = field(default_factory=lambda: dict.fromkeys((Mode.SD, Mode.SSD), _UNKNOWN))
    slowdowns: tuple[float, ...] = ()  # the latest samples
    slowdown: float = 1.0  # their median
    overlap: Average = field(default_factory=Average)  # the share of the latest rounds that were in `ssd`
    rounds: int = 0  # those whose mode `auto` chose
    last_trial: int = 0  # the count of those when the latest trial began

    @property
    def overlapped(self) -> bool:
        """Whether most recent verifications ran beside the draft, so that their curve is the fresher one."""
        return self.overlap.value > 1 / 2

    def add(self, latest: Round, previous_mode: Mode | None) -> None:
        self.rounds += 1
        self.overlap = self.overlap.add(float(latest.overlapped))
        if latest.mode == Mode.AR:
            return
        self.tokens = self.tokens.add(latest.tokens / latest.batch)
        self.rows = self.rows.add(latest.rows / latest.batch)
        self.depth = self.depth.add(latest.depth)
        if latest.mode == previous_mode:  # The first round of a mode starts from the trees that another has left.
            stretch = latest.seconds / latest.verification_seconds
            self.stretches[latest.mode] = self.stretches[latest.mode].add_time(stretch)

    def trial_is_due(self, running: Mode) -> bool:
        """Trials grow rarer as the load gets known. But `ssd` does not run for long with an unknown slowdown."""
        if running == Mode.SSD and len(self.slowdowns) < _SLOWDOWNS:
            return self.rounds >= self.last_trial + _COMPARED_ROUNDS
        next_trial = min(_TRIAL_GROWTH * self.last_trial, self.last_trial + MEMORY)
        return self.rounds >= max(next_trial, _FIRST_TRIAL)

    def start_trial(self, running: Mode) -> None:
        """Forget the measurements that count against the modes that are not running."""
        self.last_trial = self.rounds
        self.stretches[Mode.SD if running == Mode.SSD else Mode.SSD] = _UNKNOWN
        if running == Mode.AR:
            self.tokens = self.rows = self.depth = _UNKNOWN


class Auto:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._loads: dict[int, _Load] = {}  # by the bit length of the batch size
        self._recent = deque[Round](maxlen=_COMPARED_ROUNDS)  # the latest rounds, all at one load

    def forecast(self, work: Workload, acceptance: float, width: int) -> Forecast:
        load = self._load(work.batch)
        speeds = {Mode.AR: work.batch / self._verification_seconds(load, work.batch)}
        if work.has_draft:
            sd, ssd = self._sd_and_ssd_speeds(load, work.batch, acceptance)
            catch_up = self._catch_up_seconds(load, work)
            speeds |= {Mode.SD: 1 / (1 / sd + catch_up), Mode.SSD: 1 / (1 / ssd + catch_up)}
        if work.has_draft and Mode.SSD in work.modes:
            # Another request has the draft work beside the target, which is slowed whatever `auto` does.
            speeds = {Mode.AR: speeds[Mode.AR] / load.slowdown, Mode.SSD: speeds[Mode.SSD]}
        mode = _fastest(speeds, load.slowdown)
        lookahead = max(1, round(load.depth.value))
        return Forecast(mode, speeds, self._costs.verification.is_measured, work.batch, acceptance, lookahead, width)

    def start_trial(self, work: Workload, forecast: Forecast) -> Mode | None:
        load = self._load(work.batch)
        running, speeds = forecast.mode, forecast.speeds
        if not load.trial_is_due(running) or work.prefills or not work.has_draft or Mode.AUTO not in work.modes:
            return None
        ssd_at_best = speeds[Mode.SSD] * load.slowdown * load.stretches[Mode.SSD].value
        load.start_trial(running)
        if Mode.SSD in work.modes or ssd_at_best <= _MARGIN * speeds[Mode.AR]:
            return None
        return Mode.SD if running == Mode.SSD else Mode.SSD

    def learn(self, latest: Round, chosen: bool) -> None:
        """Any round can show a slowdown. The rest counts only if `auto` has `chosen` the round's mode."""
        load = self._load(latest.batch)
        if self._recent and self._load(self._recent[-1].batch) is not load:
            self._recent.clear()
        self._learn_slowdown(load, latest)
        if chosen:
            load.add(latest, self._recent[-1].mode if self._recent else None)
        self._recent.append(latest)

    def _sd_and_ssd_speeds(self, load: _Load, batch: int, acceptance: float) -> tuple[float, float]:
        """The tokens a second of both modes, if the draft had no backlog."""
        # The smallest tree has only the draft's first candidate. It stands in until there are real trees. It is also
        # the least to expect of `sd`, which waits only where that pays.
        tokens = batch * (1 + acceptance)
        seconds = self._verification_seconds(load, 2 * batch)
        step = self._costs.step.curve(overlapped=False)
        one_step = step(min(batch, step.most_rows)) + self._costs.call_seconds  # Only drafting can measure wider ones.
        least = tokens / (seconds + one_step)
        if load.tokens.samples:
            tokens = batch * load.tokens.value
            seconds = self._verification_seconds(load, batch * load.rows.value)

        sd_stretch, ssd_stretch = load.stretches[Mode.SD], load.stretches[Mode.SSD]
        # Until `sd` is measured, it counts as waiting for one step more than `ssd`.
        sd_seconds = seconds * sd_stretch.value if sd_stretch.samples else seconds * ssd_stretch.value + one_step
        sd = max(least, tokens / sd_seconds)
        ssd = tokens / (seconds * load.slowdown * ssd_stretch.value)
        return sd, max(ssd, sd / load.slowdown)  # `ssd` can always wait as `sd` does.

    def _catch_up_seconds(self, load: _Load, work: Workload) -> float:
        """What the draft's backlog costs for each token that is still to be generated.

        For new requests, a token of the backlog counts as one more row in the widest step so far. That is too little if
        all steps were narrow, and so errs towards drafting. For running requests, it counts as its share of that step.
        """
        if load.slowdown < _SMALL_SLOWDOWN:  # The draft has compute of its own, and prefills beside the target.
            return 0.0
        step = self._costs.step.curve(overlapped=False)
        token_seconds = step.slope(step.most_rows - 1) if work.prefills else step(step.most_rows) / step.most_rows
        return work.backlog * token_seconds / max(1, work.tokens_left)

    def _verification_seconds(self, load: _Load, rows: float) -> float:
        """The time with an idle draft. All modes use the same curve, so a drift in the machine's speed favours none."""
        if load.overlapped:
            return self._costs.verification.curve(overlapped=True)(rows) / load.slowdown
        return self._costs.verification.curve(overlapped=False)(rows)

    def _learn_slowdown(self, load: _Load, latest: Round) -> None:
        """Compare a verification with those just before it, if the draft has since started or stopped overlapping."""
        others = [each for each in self._recent if each.overlapped != latest.overlapped]
        others = [each for each in others if 1 / 2 <= each.rows / latest.rows <= 2]  # Only similar sizes compare well.
        if not others or not self._costs.verification.is_measured:
            return
        curve = self._costs.verification.curve(load.overlapped)
        before = median_low(each.verification_seconds / curve(each.rows) for each in others)
        after = latest.verification_seconds / curve(latest.rows)
        sample = after / before if latest.overlapped else before / after
        load.slowdowns = (*load.slowdowns, sample)[-_SLOWDOWNS:]
        load.slowdown = max(1.0, median_low(load.slowdowns))

    def _load(self, batch: int) -> _Load:
        size = batch.bit_length()
        if size not in self._loads:  # It starts from the nearest load's slowdown, but not from its trees and waits.
            known = (each for each, load in self._loads.items() if load.slowdowns)
            nearest = self._loads.get(min(known, key=lambda each: abs(each - size), default=size), _Load())
            self._loads[size] = _Load(slowdowns=nearest.slowdowns, slowdown=nearest.slowdown, overlap=nearest.overlap)
        return self._loads[size]


def _fastest(speeds: dict[Mode, float], slowdown: float) -> Mode:
    sd, ssd = speeds.get(Mode.SD, 0.0), speeds.get(Mode.SSD, 0.0)
    if max(sd, ssd) <= _MARGIN * speeds[Mode.AR]:
        return Mode.AR
    return Mode.SSD if ssd > sd or slowdown < _SMALL_SLOWDOWN else Mode.SD
