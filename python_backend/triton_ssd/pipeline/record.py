"""One request's figures: its own stats, and its events for the observer."""

import time
from dataclasses import replace

from triton_ssd.pipeline.observer import Ending, Observer, Summary
from triton_ssd.pipeline.request import Request, Stats
from triton_ssd.pipeline.timeline import Timeline
from triton_ssd.pipeline.timing import Times
from triton_ssd.speculation.messages import Mode, Outcome
from triton_ssd.speculation.policy import Choice


class Record:
    def __init__(self, request: Request, mode: Mode, observer: Observer) -> None:
        self._request, self._mode, self._observer = request, mode, observer
        self._stats = Stats()
        self._output_tokens = 0
        self._arrived = time.perf_counter()
        self.timeline = Timeline(self._arrived) if request.timeline else None
        self._admitted: float | None = None
        self._first_token: Times | None = None
        self._choice: Choice | None = None

    def admitted(self) -> None:
        if self._admitted is None:  # It is admitted again after each preemption.
            self._admitted = time.perf_counter()

    def preempted(self) -> None:
        self._stats.preemptions += 1
        self._observer.preempted()

    def followed(self, choice: Choice) -> None:
        self._choice = choice
        self._observer.followed(choice.tactic.mode)

    def looked_up(self, hit: bool) -> None:
        self._stats.cache_hits += hit
        self._stats.cache_misses += not hit
        self._observer.looked_up(hit)
        if self.timeline:
            self.timeline.looked_up(hit)

    def advanced(self, drafted: int, outcome: Outcome, kept: int, times: Times) -> None:
        """A round has ended, and the answer has `kept` of its tokens: a stop string may leave out the last ones."""
        stats, accepted = self._stats, min(outcome.accepted, kept)
        stats.rounds += 1
        stats.drafted += drafted
        stats.accepted += accepted
        self._output_tokens += kept
        if self.timeline:
            self.timeline.advanced(accepted, kept)
        if drafted:
            self._observer.verified(drafted, accepted)
        if self._first_token is None:
            self._first_token = times
            stats.prefill_seconds = times.elapsed - (self._admitted or self._arrived)
            stats.cached_tokens = outcome.cached
            self._observer.first_token(times.elapsed - self._arrived)
        else:
            decoding = times.since(self._first_token)
            self._observer.next_tokens(kept, decoding.elapsed - stats.decode_seconds)
            stats.decode_seconds, stats.overhead_seconds = decoding.elapsed, decoding.overhead
            stats.bubble_ratio = min(1.0, decoding.verifier_bubble / decoding.elapsed)

    def ended(self, ending: Ending, error: str) -> Stats:
        now, request = time.perf_counter(), self._request
        choice = str(self._choice) if self._choice and self._mode == Mode.AUTO else ""
        stats = replace(self._stats, queue_seconds=(self._admitted or now) - self._arrived, choice=choice)
        counts = len(request.prompt), self._output_tokens
        self._observer.ended(Summary(request.label, self._mode, ending, *counts, now - self._arrived, stats, error))
        return replace(stats, timeline=tuple(self.timeline.events)) if self.timeline else stats
