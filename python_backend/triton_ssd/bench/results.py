"""From waves to rows: one for each contender under each condition.

Rates pool all runs, as a total over a total and not as a mean of ratios. None means that nothing was counted.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self, TypeVar

import numpy as np

from triton_ssd.bench.measure import Label, Run, Wave

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Work = tuple[int, float]  # tokens, and the seconds that they took

_MARGIN_WITHOUT_ERROR = 0.1  # A ratio from a single wave counts as a gain or a loss only beyond this.
_CHALLENGERS = ("ssd", "auto")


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
        return self.ratio - self._margin > 1

    @property
    def is_loss(self) -> bool:
        return self.ratio + self._margin < 1

    @property
    def _margin(self) -> float:
        return _MARGIN_WITHOUT_ERROR if self.error is None else 2 * self.error

    def per_gpu(self, label: Label, baseline: Label) -> "Speedup | None":
        if not (label.gpus and baseline.gpus):
            return None
        scale = baseline.gpus / label.gpus
        return Speedup(self.ratio * scale, None if self.error is None else self.error * scale)

    def __str__(self) -> str:
        return f"{self.ratio:.2f}" + ("" if self.error is None else f" ±{self.error:.2f}")


def decoding(runs: Sequence[Run]) -> Work:
    """Counts only while every run has its first tokens and none its last, which leaves prefill out."""
    start, end = max(run.arrivals[0] for run in runs), min(run.arrivals[-1] for run in runs)
    return sum(start < time <= end for run in runs for time in run.arrivals), max(0, end - start)


def whole(runs: Sequence[Run]) -> Work:
    """Counts from the first request to the last token."""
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
        return ratio(speed(some, label), speed(some, baseline))

    if not (pooled := over(waves)):
        return None
    ratios = []
    for left_out in {wave.jobs[0].seed for wave in waves}:
        if without := over([wave for wave in waves if wave.jobs[0].seed != left_out]):
            ratios.append(without)
    error = statistics.pstdev(ratios) * math.sqrt(len(ratios) - 1) if len(ratios) > 1 else None
    return Speedup(pooled, error)


def percentiles(values: Sequence[float]) -> Percentiles | None:
    return Percentiles(*np.percentile(values, (50, 90, 99)).tolist()) if values else None


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@dataclass(frozen=True)
class Condition:
    temperature: float
    clients: int
    task: str | None = None  # None stands for all of them.

    @classmethod
    def of(cls, wave: Wave) -> Self:
        return cls(wave.jobs[0].temperature, len(wave.jobs))


@dataclass(frozen=True)
class Result:
    """One row. Its fields are also the keys of a row in the JSON."""

    label: Label
    condition: Condition
    requests: int
    output_tokens: int
    prompt_tokens: int
    cached_tokens: int  # of the prompts. Anything but 0 flatters the time to the first token.
    decode_tokens_per_second: float | None  # without prefill. Clients that never all decode at once have none.
    total_tokens_per_second: float | None  # with prefill
    tokens_per_second_per_gpu: float | None  # its `speed`, divided by its GPUs
    repeats: list[float]  # the speed in each
    speedup: Speedup | None  # over the first contender
    first_token_seconds: float  # the mean
    first_token_percentiles: Percentiles | None
    inter_token_percentiles: Percentiles | None  # Tokens that come together are 0 seconds apart.
    tokens_per_round: float | None  # Only the server's own modes have this and the next three.
    acceptance_rate: float | None
    hit_rate: float | None
    bubble_ratio: float | None
    equal_outputs: int | None  # answers that equal the first contender's first, or None if they need not

    @property
    def speed(self) -> float | None:
        return self.decode_tokens_per_second if self.condition.clients == 1 else self.total_tokens_per_second


@dataclass(frozen=True)
class Comparison:
    """The fastest contender of one mode, over the fastest of another."""

    label: Label
    condition: Condition
    over: str
    speedup: Speedup | None
    first_token_speedup: float | None
    speedup_per_gpu: Speedup | None


class Results:
    """`seeded` are the contenders whose sampled text depends on nothing but prompt and seed."""

    def __init__(self, waves: Sequence[Wave], seeded: Collection[Label]) -> None:
        self._seeded = seeded
        self._waves = grouped(waves, Condition.of)
        self._references: dict[tuple[int, float], Run] = {}  # the first contender's first answer to each job
        for wave in waves:
            for job, run in zip(wave.jobs, next(iter(wave.runs.values())), strict=True):
                self._references.setdefault((job.seed, job.temperature), run)

    def speedup(self, condition: Condition, label: Label, baseline: Label) -> Speedup | None:
        return speedup(self._waves[condition], label, baseline)

    def overall(self) -> list[Result]:
        return [row for condition, waves in self._waves.items() for row in self._rows(condition, waves)]

    def by_task(self) -> list[Result]:
        rows: list[Result] = []
        for condition, waves in self._waves.items():
            tasks = grouped(waves, lambda wave: wave.jobs[0].task)
            if condition.clients == 1 and len(tasks) > 1:
                for task, own in tasks.items():
                    rows += self._rows(Condition(condition.temperature, 1, task), own)
        return rows

    def comparisons(self) -> Iterator[Comparison]:
        for condition, waves in self._waves.items():
            modes = grouped(self._rows(condition, waves), lambda row: (row.label.mode, row.label.dtype))
            best = [max(rows, key=lambda row: row.speed or 0) for rows in modes.values()]
            for ours in (row for row in best if row.label.mode in _CHALLENGERS):
                for other in (row for row in best if row is not ours):
                    sooner = ratio(other.first_token_seconds, ours.first_token_seconds)
                    faster = speedup(waves, ours.label, other.label)
                    per_gpu = faster.per_gpu(ours.label, other.label) if faster else None
                    yield Comparison(ours.label, condition, other.label.name, faster, sooner, per_gpu)

    def _rows(self, condition: Condition, waves: Sequence[Wave]) -> list[Result]:
        return [self._row(label, condition, waves) for label in waves[0].runs]

    def _row(self, label: Label, condition: Condition, waves: Sequence[Wave]) -> Result:
        runs = [run for wave in waves for run in wave.runs[label]]
        stats = [run.stats for run in runs if run.stats]
        repeats = [speed(own, label) for own in grouped(waves, lambda wave: wave.repeat).values()]
        bubble_seconds = sum(each.bubble_ratio * each.decode_seconds for each in stats)
        first_tokens = [run.first_token_seconds for run in runs]
        gaps = [later - earlier for run in runs for earlier, later in pairwise(run.arrivals)]
        decode_rounds = sum(each.rounds - 1 for each in stats)  # A request's first round is its prefill.
        hits = sum(each.cache_hits for each in stats)
        baseline = next(iter(waves[0].runs))
        references = [self._references[job.seed, job.temperature] for wave in waves for job in wave.jobs]
        comparable = label in self._seeded or not condition.temperature
        return Result(
            label=label,
            condition=condition,
            requests=len(runs),
            output_tokens=sum(len(run.arrivals) for run in runs),
            prompt_tokens=sum(run.prompt_tokens for run in runs),
            cached_tokens=sum(run.cached_tokens for run in runs),
            decode_tokens_per_second=rate(decoding(wave.runs[label]) for wave in waves),
            total_tokens_per_second=rate(whole(wave.runs[label]) for wave in waves),
            tokens_per_second_per_gpu=ratio(speed(waves, label), label.gpus),
            repeats=[each for each in repeats if each],
            speedup=None if label == baseline else speedup(waves, label, baseline),
            first_token_seconds=statistics.mean(first_tokens),
            first_token_percentiles=percentiles(first_tokens),
            inter_token_percentiles=percentiles(gaps),
            tokens_per_round=ratio(len(gaps), decode_rounds),
            acceptance_rate=ratio(sum(each.accepted for each in stats), sum(each.drafted for each in stats)),
            hit_rate=ratio(hits, hits + sum(each.cache_misses for each in stats)),
            bubble_ratio=ratio(bubble_seconds, sum(each.decode_seconds for each in stats)),
            equal_outputs=sum(map(Run.says_the_same, runs, references)) if comparable else None,
        )
