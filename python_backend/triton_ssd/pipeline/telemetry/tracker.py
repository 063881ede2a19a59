"""One request's figures: its own stats, and its events for the recorder."""

from dataclasses import replace
from typing import NamedTuple

from triton_ssd.pipeline.request import Request, Stats
from triton_ssd.pipeline.telemetry.recorder import Ending, Recorder, Summary
from triton_ssd.pipeline.telemetry.timeline import Timeline, now
from triton_ssd.speculation.auto import Forecast
from triton_ssd.speculation.config import Fallback, Mode
from triton_ssd.speculation.messages import Outcome
from triton_ssd.speculation.paths import Node, Tokens
from triton_ssd.speculation.selection import RoundState
from triton_ssd.speculation.tree import Tree


class Times(NamedTuple):
    """Running totals in seconds. Only the difference between two readings means something."""

    elapsed: float
    verifier_bubble: float  # with no call to the target in flight
    speculator_bubble: float  # with none to the draft
    overhead: float  # outside the models' passes

    def since(self, earlier: "Times") -> "Times":
        return Times(*(max(0.0, later - then) for later, then in zip(self, earlier, strict=True)))


class RequestTracker:
    def __init__(self, request: Request, mode: Mode, fallback: Fallback | None, recorder: Recorder) -> None:
        self._request, self._mode, self._fallback, self._recorder = request, mode, fallback, recorder
        self._stats = Stats()
        self._output_tokens = 0
        self._arrived = now()
        self.timeline = Timeline(self._arrived) if request.timeline else None
        self._admitted: float | None = None
        self._first_token: Times | None = None
        self._forecast: Forecast | None = None
        self._drafted = 0  # the depth of the latest proposal

    def admitted(self) -> None:
        if self._admitted is None:  # It is admitted again after each preemption.
            self._admitted = now()

    def preempted(self) -> None:
        self._stats.preemptions += 1
        self._recorder.preempted()

    def proposed(self, before: RoundState, after: RoundState, nodes: list[Node], forecast: Forecast) -> None:
        """A round's proposal has been sent. The two states differ if the target has waited for the draft."""
        self._drafted = max((len(node.path) for node in nodes), default=0)
        if self.timeline:
            self.timeline.proposed(self._drafted, len(nodes))
        if not before.decoding:
            return
        self._forecast = forecast
        mode = before.limits.mode
        self._recorder.proposed(mode, len(nodes), matched=_has_lookup(before.tree, nodes))
        wants_draft = mode != Mode.AR or self._mode in (Mode.SD, Mode.SSD)  # also while the draft is down
        if wants_draft and before.limits.proposal.depth and not before.tree.hit:
            self._recorder.fell_back(self._fallback_taken(after, nodes))

    def _fallback_taken(self, after: RoundState, nodes: list[Node]) -> Fallback:
        """What a round has done after a miss, whichever fallback is set."""
        if not after.tree.hit:
            return Fallback.NGRAM if nodes else Fallback.AR
        if after.limits.mode == Mode.SSD and self._fallback == Fallback.SHORT:
            return Fallback.SHORT
        return Fallback.REDRAFT

    def rerooted(self, state: RoundState, tokens: Tokens, kept: Tree | None) -> None:
        """A round has given these tokens. Nothing is `kept` of a sequence that needs no further proposal."""
        expansions = state.tree.expansions
        used = sum(tokens[:depth] in expansions for depth in range(len(tokens)))
        self._recorder.evicted(len(expansions) - used - (len(kept.expansions) if kept else 0))
        if kept and state.decoding and state.limits.mode == Mode.SSD:
            hit = kept.hit
            self._stats.cache_hits += int(hit)
            self._stats.cache_misses += int(not hit)
            self._recorder.cache_queried(hit)
            if self.timeline:
                self.timeline.cache_queried(hit)

    def advanced(self, outcome: Outcome, kept: int, times: Times) -> None:
        """A round has ended, and the answer has `kept` of its tokens: a stop string may leave out the last ones."""
        stats, drafted = self._stats, self._drafted
        accepted = min(outcome.accepted, kept)
        stats.rounds += 1
        stats.drafted += drafted
        stats.accepted += accepted
        self._output_tokens += kept
        if self.timeline:
            self.timeline.advanced(accepted, kept)
        if drafted:
            self._recorder.verified(drafted, accepted)
        if self._first_token is None:
            self._first_token = times
            stats.prefill_seconds = times.elapsed - (self._admitted or self._arrived)
            stats.cached_tokens = outcome.cached
            self._recorder.first_token(times.elapsed - self._arrived)
        else:
            decoding = times.since(self._first_token)
            self._recorder.next_tokens(kept, decoding.elapsed - stats.decode_seconds)
            stats.decode_seconds, stats.overhead_seconds = decoding.elapsed, decoding.overhead
            stats.bubble_ratio = min(1.0, decoding.verifier_bubble / decoding.elapsed)

    def ended(self, ending: Ending, error: str) -> Stats:
        request, ended = self._request, now()
        choice = str(self._forecast) if self._forecast and self._mode == Mode.AUTO else ""
        stats = replace(self._stats, queue_seconds=(self._admitted or ended) - self._arrived, choice=choice)
        if not request.runs_no_model:  # To tokenize a prompt is no generation.
            tokens = len(request.prompt), self._output_tokens
            summary = Summary(request.label, self._mode, ending, *tokens, ended - self._arrived, stats, error)
            self._recorder.ended(summary)
        return replace(stats, timeline=tuple(self.timeline.events)) if self.timeline else stats


def _has_lookup(tree: Tree, nodes: list[Node]) -> bool:
    """Whether the proposal has a token that lookup suggests as the next one that is not forced."""
    forced = tree.forced
    suggestion = tree.lookup.suggest(forced, None) if tree.lookup else None
    if suggestion is None:
        return False
    paths = {(*forced, token) for token in suggestion.candidates}
    return any(node.path in paths for node in nodes)
