"""One request's state in the orchestrator. Its token list is the only truth: KV is a cache of it."""

import asyncio
import logging
import secrets
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

from triton_ssd.errors import GenerationError, RequestError, UnavailableError
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.pipeline.lookup import Indexer, RequestLookup
from triton_ssd.pipeline.output import Output
from triton_ssd.pipeline.request import DEFAULT_MAX_TOKENS, FinishReason, Request, Stats
from triton_ssd.pipeline.telemetry.observer import Ending, Observer
from triton_ssd.pipeline.telemetry.record import Record, Times
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.config import Mode, SpeculationConfig, Spread
from triton_ssd.speculation.guesses import Guesses
from triton_ssd.speculation.limits import Controls
from triton_ssd.speculation.messages import Outcome, Update, sequence_places
from triton_ssd.speculation.paths import Tokens
from triton_ssd.speculation.policy import RoundPlan
from triton_ssd.speculation.selection import RoundState
from triton_ssd.speculation.sources import Calibration
from triton_ssd.speculation.tree import Tree
from triton_ssd.text.tokens.detokenizer import Decode

logger = logging.getLogger(__name__)

_ERRORS = {
    Ending.INVALID: RequestError,
    Ending.UNAVAILABLE: UnavailableError,
    Ending.DEADLINE: GenerationError,
    Ending.ERROR: GenerationError,
}


class Phase(Enum):
    CLOSED = auto()  # The target has nothing of it: it is new, preempted or lost.
    PREFILL = auto()  # It has all of its tokens, but not yet their KV.
    DECODE = auto()


class TargetState(NamedTuple):
    """What the target has of a sequence."""

    phase: Phase = Phase.CLOSED
    spare_kv: int = 0  # in its prefill: tokens whose KV the next round will not store yet
    suspect: bool = False  # Since its latest outcome, it was in a call that failed.
    lost: bool = False  # Since then, the target has asked for a recompute.


class Sequence:
    def __init__(
        self,
        request: Request,
        config: SchedulerConfig,
        decode: Decode,
        observer: Observer,
        indexer: Indexer,
        calibration: Calibration,
    ) -> None:
        self.id = secrets.token_hex(16)
        self.request = request
        self.speculation = SpeculationConfig.merged(config.speculation, request.speculation, request)
        self.mode = self.speculation.mode or Mode.AUTO
        self.tokens = list(request.prompt)
        # A prefill ends in a token, which the output drops if none is wanted.
        max_tokens = (
            max(DEFAULT_MAX_TOKENS, request.min_tokens) if request.max_tokens is None else request.max_tokens or 1
        )
        self.max_length = min(len(request.prompt) + max_tokens, config.max_context)
        self.round = 0
        self.cached_tokens = 0  # The target found the KV of so many of the prompt's tokens in its cache.
        self.target_state = TargetState()  # Only the verifier sets it.
        self.ended = False
        self.on_end = ExitStack()
        self._lookahead = self.speculation.depth(config.lookahead_ceiling)
        self._forced: Tokens = ()  # what the latest outcome said must come next
        self._lookup = RequestLookup(indexer, request, self.tokens, self.max_length, self.on_end)
        self._pages: tuple[int, ...] | None = None
        self._end_tokens = frozenset(request.stop_tokens).union(() if request.ignore_eos else config.end_tokens)
        self._sampling = self._sampling_under(config)
        self.rejects = self._sampling.rejects
        self._controls = Controls(
            self.speculation,
            self._lookahead,
            config.max_lookahead,
            config.cache_eviction,
            self._end_tokens,
            self.rejects,
        )
        guesses = Guesses(self._sampling).after(request.prompt) if self._controls.guesses else None
        self.tree = Tree({}, guesses=guesses)
        self._calibration = calibration
        self._misses = 0  # These are the latest outcomes in a row that the draft had not expanded.
        self._to_emit: tuple[Outcome, Times] | None = None  # from `commit` until `end_round`
        self.output = Output(request, self._end_tokens, decode)
        self.record = Record(request, self.mode, self.speculation.fallback, observer)

    @property
    def decoding(self) -> bool:
        return self.target_state.phase is Phase.DECODE

    @property
    def tokens_left(self) -> int:
        """That may still be drafted. A round adds a bonus token too."""
        return self.max_length - len(self.tokens) - 1

    def kv_after(self, new_tokens: int) -> int:
        """The KV, in tokens, that is kept for a round once the sequence has grown so much. A tree may use more."""
        return min(len(self.tokens) + new_tokens + self._lookahead + 1, self.max_length)

    def places_after(self, new_tokens: int, reach: int) -> int:
        """The same for sliding and recurrent layers, whose rows read that many tokens before their own."""
        return min(self.kv_after(new_tokens), sequence_places(reach, self._lookahead))

    def keep_to_lookahead(self) -> None:
        """Count forced tokens against the lookahead. Sliding and recurrent layers have places for no deeper round."""
        self._controls.max_depth = self._lookahead

    def pages(self, size: int) -> tuple[int, ...]:
        """A hash for each page of the prompt that can be shared, over the salt and all tokens up to the page's end."""
        if self.request.scores_prompt:  # It computes them all.
            return ()
        if self._pages is None:
            prompt, salt = self.request.prompt, hash(self.request.sampling.cache_salt)
            pages = (prompt[end - size : end] for end in range(size, len(prompt), size))  # The last token must run.
            self._pages = tuple(accumulate(pages, lambda before, page: hash((before, page)), initial=salt))[1:]
        return self._pages

    def begin_round(self, plan: RoundPlan, verifies_trees: bool) -> RoundState:
        calibration = self._calibration
        tree = self.tree.force(self._forced)
        mode = plan.modes[self.mode]
        limits = self._controls.limits(mode, tree, self._misses, self.tokens_left, self.decoding, verifies_trees)
        depth = max(limits.proposal.depth, limits.ahead.depth if limits.drafts_ahead else 0)
        lookup = self._lookup.find(depth, limits.shortest_match, tree.forced) if self._lookahead else None
        by_rank = (self.speculation.spread or Spread.BEST_FIRST).by_rank(calibration.acceptance.rate)
        return RoundState(tree._replace(calibration=calibration, by_rank=by_rank, lookup=lookup), limits, self.decoding)

    def end_round(self, tree: Tree, outcome: Outcome | None) -> None:
        """Keep what the round has grown of the tree, from the outcome's node on."""
        self.tree = tree.advance(outcome.tokens) if outcome else tree
        if outcome:
            self._misses = 0 if self.tree.hit else self._misses + 1
        if self._to_emit:
            asyncio.get_running_loop().call_soon(self._emit, *self._to_emit)
            self._to_emit = None

    def learn_picks(self, tree: Tree, tokens: Tokens) -> None:
        """The target has picked these tokens from that tree's root on."""
        self._calibration = tree.teach(self._calibration, tokens)

    def update(self, seen: int) -> Update:
        """For a callee that has `seen` this many of the tokens."""
        sampling = None if seen else self._sampling
        if sampling and self.round:  # The prompt's came with the first outcome.
            sampling = replace(sampling, prompt_logprobs=None)
        return Update(self.id, self.round, len(self.tokens), tuple(self.tokens[seen:]), sampling, self.max_length)

    def commit(self, outcome: Outcome, times: Times) -> None:
        """Take a round's tokens. The first, and those that could be the last, wait for no draft.

        The output gets all others once the next round is sent, so that the draft's reply need not queue behind them.
        """
        self.tokens += outcome.tokens
        self._forced = outcome.forced if self.speculation.fast_forwards else ()
        self.cached_tokens = self.cached_tokens if self.round else outcome.cached
        self.round += 1
        if self.tokens_left < 0 or self.output.may_stop_within(outcome.tokens):
            self._emit(outcome, times)
        elif self.round == 1:
            asyncio.get_running_loop().call_soon(self._emit, outcome, times)
        else:
            self._to_emit = outcome, times

    def finish(self, reason: FinishReason) -> None:
        """End without an error."""
        if self.ended:
            return
        try:
            self.output.flush()
        except Exception as error:
            self._crash(error)
        else:
            reason = FinishReason.STOP if self.output.stopped else reason  # What was held back may have had a stop.
            stats = self._leave(Ending(reason))
            stats.stop_word, stats.reasoning_tokens = self.output.stop_word, self.output.reasoning_tokens
            self.output.close((reason, stats))

    def fail(self, ending: Ending, error: str, kind: type[Exception] | None = None) -> None:
        """End with an error, which is of the ending's own kind unless another is given."""
        if not self.ended:
            self._leave(ending, error)
            self.output.close((kind or _ERRORS[ending])(error))

    def _sampling_under(self, config: SchedulerConfig) -> Sampling:
        request = self.request
        processors = replace(
            request.sampling.processors,
            min_tokens=request.min_tokens,
            end_tokens=tuple(self._end_tokens),
            prompt_length=len(request.prompt),
        )
        saguaro_c = 1.0 if self.mode == Mode.SD else config.saguaro_c  # It pays only through outcomes drafted ahead.
        return replace(request.sampling, processors=processors, acceptance=config.acceptance, saguaro_c=saguaro_c)

    def _emit(self, outcome: Outcome, times: Times) -> None:
        if self.ended:  # Its client may have left during the round.
            return
        try:
            self.record.advanced(outcome, self.output.add(outcome), times)
        except Exception as error:
            self._crash(error)
        if self.output.stopped:
            self.finish(FinishReason.STOP)
        elif self.tokens_left < 0:
            self.finish(FinishReason.LENGTH)

    def _crash(self, error: Exception) -> None:
        logger.exception("a request's answer could not be made")
        self.fail(Ending.ERROR, f"the answer could not be made: {error}")

    def _leave(self, ending: Ending, error: str = "") -> Stats:
        self.ended = True
        self.on_end.close()
        return self.record.ended(ending, error)
