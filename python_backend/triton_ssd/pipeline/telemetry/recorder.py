"""Counts the events of the rounds into the metrics, whose meanings are in `catalog.py`.

It runs inside the round, where it must neither block nor raise. So it only adds to numbers and to bounded queues.
The event loop alone writes, and a total never falls. So another thread can read them without a lock.
"""

import time
from collections import deque
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from triton_ssd.pipeline.request import Stats
from triton_ssd.pipeline.telemetry import catalog
from triton_ssd.pipeline.telemetry.catalog import METRICS, Kind, Metric, Series
from triton_ssd.speculation.auto import Forecast
from triton_ssd.speculation.config import WAITS, Fallback, Mode
from triton_ssd.speculation.messages import KvUsage
from triton_ssd.speculation.paths import MAX_LOOKAHEAD

MAX_SAMPLES = 1024  # of one histogram, between two readings. Older ones are dropped.
MAX_SUMMARIES = 2**14

Item = TypeVar("Item")


class Ending(StrEnum):
    """The finish reasons, and the ways to end with an error."""

    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"
    DEADLINE = "deadline"
    ERROR = "error"
    INVALID = "invalid"  # refused, because it can never be served
    UNAVAILABLE = "unavailable"  # refused, because the server is full, stopping or without its target


@dataclass(frozen=True, slots=True)
class Summary:
    """A request that has ended. It holds none of its text."""

    label: str  # the client's name for the request
    mode: Mode
    ending: Ending
    prompt_tokens: int
    output_tokens: int
    seconds: float  # since it arrived
    stats: Stats
    error: str = ""


@dataclass(frozen=True, slots=True)
class Status:
    running: int
    waiting: int
    draft_down: str  # why, or empty while it is up
    target_down: str
    target_kv: KvUsage  # as of the latest reply
    draft_kv: KvUsage
    expanded: int  # nodes, in all trees
    forecast: Forecast | None = None  # the latest in `auto` mode


class Recorder:
    def __init__(self) -> None:
        self._totals = {metric: 0.0 for metric in METRICS if metric.kind == Kind.COUNTER and not metric.labels}
        self._endings = dict.fromkeys(Ending, 0)
        self._fallbacks: dict[Fallback, int] = dict.fromkeys(WAITS, 0)
        self._modes: dict[Mode, int] = {mode: 0 for mode in Mode if mode != Mode.AUTO}
        self._bubbles = {"verifier": 0.0, "speculator": 0.0}
        self._drafted = [0] * (MAX_LOOKAHEAD + 1)  # [n]: how many proposals had n tokens
        self._accepted = [0] * (MAX_LOOKAHEAD + 1)
        self._samples = {metric: deque[float](maxlen=MAX_SAMPLES) for metric in METRICS if metric.buckets}
        self._summaries = deque[tuple[float, Summary]](maxlen=MAX_SUMMARIES)

    def cache_queried(self, hit: bool) -> None:
        self._totals[catalog.HITS if hit else catalog.MISSES] += 1

    def evicted(self, nodes: int) -> None:
        self._totals[catalog.EVICTIONS] += nodes

    def crowded_out(self, nodes: int) -> None:
        self._totals[catalog.CROWDED_OUT] += nodes

    def proposed(self, mode: Mode, nodes: int, matched: bool) -> None:
        """A sequence had a round in this mode, which is never `auto`. Its prefill does not count."""
        self._modes[mode] += 1
        self._totals[catalog.NODES] += nodes
        self._totals[catalog.MATCHES] += int(matched)

    def fell_back(self, kind: Fallback) -> None:
        self._fallbacks[kind] += 1

    def verified(self, drafted: int, accepted: int) -> None:
        self._totals[catalog.PROPOSALS] += 1
        self._totals[catalog.DRAFTED] += drafted
        self._totals[catalog.ACCEPTED] += accepted
        self._drafted[drafted] += 1
        self._accepted[accepted] += 1

    def first_token(self, seconds: float) -> None:
        self._totals[catalog.OUTPUT_TOKENS] += 1
        self._samples[catalog.FIRST_TOKEN_TIME].append(seconds)

    def next_tokens(self, count: int, seconds: float) -> None:
        self._totals[catalog.OUTPUT_TOKENS] += count
        self._samples[catalog.INTER_TOKEN_TIME].append(seconds)

    def round_ended(self, seconds: float, verifier_bubble: float, speculator_bubble: float) -> None:
        self._totals[catalog.ROUNDS] += 1
        self._totals[catalog.ROUND_SECONDS] += seconds
        self._bubbles["verifier"] += verifier_bubble
        self._bubbles["speculator"] += speculator_bubble

    def preempted(self) -> None:
        self._totals[catalog.PREEMPTIONS] += 1

    def ended(self, summary: Summary) -> None:
        """This comes exactly once for each request that needs a model, refused ones too."""
        self._endings[summary.ending] += 1
        self._summaries.append((time.time(), summary))
        if summary.ending not in (Ending.INVALID, Ending.UNAVAILABLE):
            self._samples[catalog.QUEUE_TIME].append(summary.stats.queue_seconds)
        if summary.output_tokens:
            self._totals[catalog.PROMPT_TOKENS] += summary.prompt_tokens
            self._totals[catalog.CACHED_TOKENS] += summary.stats.cached_tokens
            self._samples[catalog.REQUEST_TIME].append(summary.seconds)
        if summary.output_tokens > 1:
            self._samples[catalog.TOKEN_TIME].append(summary.stats.decode_seconds / (summary.output_tokens - 1))

    def totals(self) -> dict[Series, float]:
        """Every counter. A position is there once a proposal has reached it."""
        totals = {metric(): total for metric, total in self._totals.items()}
        totals |= {catalog.REQUESTS(ending): count for ending, count in self._endings.items()}
        totals |= {catalog.FALLBACKS(kind): count for kind, count in self._fallbacks.items()}
        totals |= {catalog.MODE_ROUNDS(mode): count for mode, count in self._modes.items()}
        totals |= {catalog.BUBBLE_SECONDS(part): seconds for part, seconds in self._bubbles.items()}
        for position in range(MAX_LOOKAHEAD):
            if drafted := sum(self._drafted[position + 1 :]):
                totals[catalog.DRAFTED_AT(position)] = drafted
                totals[catalog.ACCEPTED_AT(position)] = sum(self._accepted[position + 1 :])
        return totals

    def take_samples(self) -> dict[Metric, list[float]]:
        return {metric: _take(samples) for metric, samples in self._samples.items()}

    def take_summaries(self) -> list[tuple[float, Summary]]:
        return _take(self._summaries)


def _take(queue: deque[Item]) -> list[Item]:
    """Take only what the queue holds now, so that a fast writer cannot keep the reader busy."""
    return [queue.popleft() for _ in range(len(queue))]
