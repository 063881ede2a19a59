"""From waves to rows: one for each contender under each condition."""

import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from triton_ssd.bench import figures
from triton_ssd.bench.contenders import Job, Label, Run
from triton_ssd.bench.figures import Percentiles, Speedup, grouped, percentiles, rate, ratio, speed, speedup, total
from triton_ssd.bench.measure import Wave

_CHALLENGERS = ("ssd", "auto")


@dataclass(frozen=True)
class Condition:
    temperature: float
    clients: int
    task: str | None = None  # None: all of them


@dataclass(frozen=True)
class Result:
    label: Label
    condition: Condition
    requests: int
    output_tokens: int
    prompt_tokens: int
    cached_tokens: int  # of the prompts. Anything but 0 flatters the time to the first token.
    decode_tokens_per_second: float | None
    total_tokens_per_second: float | None
    repeats: list[float]  # the speed in each
    speedup: Speedup | None  # over the first contender
    first_token_seconds: float
    first_token_percentiles: Percentiles | None
    inter_token_percentiles: Percentiles | None  # Tokens that come together are 0 seconds apart.
    tokens_per_round: float | None
    acceptance_rate: float | None
    hit_rate: float | None
    bubble_ratio: float | None
    equal_outputs: int | None  # None: its answers need not equal the reference's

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


class Results:
    """`seeded` are the contenders whose sampled text depends on nothing but prompt and seed."""

    def __init__(self, waves: Sequence[Wave], seeded: Collection[Label]) -> None:
        self._seeded = seeded
        self._waves = grouped(waves, lambda wave: Condition(wave.jobs[0].temperature, len(wave.jobs)))
        self._references: dict[tuple[int, float], Run] = {}  # the first contender's first answer to each job
        for wave in waves:
            for job, run in zip(wave.jobs, next(iter(wave.runs.values())), strict=True):
                self._references.setdefault((job.seed, job.temperature), run)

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
                    yield Comparison(ours.label, condition, other.label.name, faster, sooner)

    def _rows(self, condition: Condition, waves: Sequence[Wave]) -> list[Result]:
        return [self._row(label, condition, waves) for label in waves[0].runs]

    def _row(self, label: Label, condition: Condition, waves: Sequence[Wave]) -> Result:
        runs = [run for wave in waves for run in wave.runs[label]]
        stats = [run.stats for run in runs if run.stats]
        repeats = [speed(own, label) for own in grouped(waves, lambda wave: wave.repeat).values()]
        bubble_seconds = sum(each.bubble_ratio * each.decode_seconds for each in stats)
        first_tokens, baseline = [run.first_token_seconds for run in runs], next(iter(waves[0].runs))
        comparable = label in self._seeded or not condition.temperature
        return Result(
            label=label,
            condition=condition,
            requests=len(runs),
            output_tokens=sum(len(run.arrivals) for run in runs),
            prompt_tokens=sum(run.prompt_tokens for run in runs),
            cached_tokens=sum(run.cached_tokens for run in runs),
            decode_tokens_per_second=rate(figures.decoding(wave.runs[label]) for wave in waves),
            total_tokens_per_second=rate(figures.whole(wave.runs[label]) for wave in waves),
            repeats=[each for each in repeats if each],
            speedup=None if label == baseline else speedup(waves, label, baseline),
            first_token_seconds=statistics.mean(first_tokens),
            first_token_percentiles=percentiles(first_tokens),
            inter_token_percentiles=percentiles([b - a for run in runs for a, b in pairwise(run.arrivals)]),
            # A request's first round is its prefill, and gives its first token.
            tokens_per_round=ratio(sum(len(run.arrivals) - 1 for run in runs), total(stats, "rounds") - len(stats)),
            acceptance_rate=ratio(total(stats, "accepted"), total(stats, "drafted")),
            hit_rate=ratio(total(stats, "cache_hits"), total(stats, "cache_hits") + total(stats, "cache_misses")),
            bubble_ratio=ratio(bubble_seconds, total(stats, "decode_seconds")),
            equal_outputs=self._equal([job for wave in waves for job in wave.jobs], runs) if comparable else None,
        )

    def _equal(self, jobs: Sequence[Job], runs: Sequence[Run]) -> int:
        references = (self._references[job.seed, job.temperature] for job in jobs)
        return sum(map(Run.says_the_same, runs, references))
