"""One request's state in the orchestrator. Its token list is the only truth: KV is a cache of it."""

import asyncio
import logging
import secrets
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from triton_ssd.errors import GenerationError, RequestError, UnavailableError
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.pipeline.lookup import Indexer, RequestLookup
from triton_ssd.pipeline.output import Output
from triton_ssd.pipeline.request import DEFAULT_MAX_TOKENS, FinishReason, Request, Stats
from triton_ssd.pipeline.telemetry.recorder import Ending, Recorder
from triton_ssd.pipeline.telemetry.tracker import RequestTracker, Times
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

_ERRORS = {Ending.INVALID: RequestError, Ending.UNAVAILABLE: UnavailableError}  # Any other is a GenerationError.


class Phase(Enum):
    CLOSED = auto()  # The target has nothing of it: it is new, preempted or lost.
    PREFILL = auto()  # It has all of its tokens, but not yet their KV.
    DECODE = auto()


class TargetState(NamedTuple):
    phase: Phase = Phase.CLOSED
    spare_kv: int = 0  # as in its latest `Verdict`
    suspect: bool = False  # whether it was in a failed call since its latest outcome
    lost: bool = False  # whether the target has asked for a recompute since then


class Sequence:
    def __init__(
        self,
        request: Request,
        config: SchedulerConfig,
        decode: Decode,
        recorder: Recorder,
        indexer: Indexer,
        calibration: Calibration,
    ) -> None:
        self.id = secrets.token_hex(16)
        self.request = request
        self.speculation = SpeculationConfig.merged(config.speculation, request.speculation, request)
        self.mode = self.speculation.mode or Mode.AUTO
        self.tokens = list(request.prompt)
        self.max_length = min(len(request.prompt) + _max_tokens(request), config.max_context)
        self.round = 0
        self.cached_tokens = 0  # the prompt's tokens whose KV the target found in its prefix cache
        self.target_state = TargetState()  # Only the verifier sets it.
        self.ended = False
        self.on_end = ExitStack()
        self._page_hashes: tuple[int, ...] | None = None

        end_tokens = frozenset(request.stop_tokens).union(() if request.ignore_eos else config.end_tokens)
        self._sampling = _sampling(request, config, self.mode, end_tokens)
        self.rejects = self._sampling.rejects
        self._lookahead = self.speculation.depth(config.lookahead_ceiling)
        self._controls = Controls(
            self.speculation, self._lookahead, config.max_lookahead, config.cache_eviction, end_tokens, self.rejects
        )

        guesses = Guesses(self._sampling).after(request.prompt) if self._controls.guesses else None
        self.tree = Tree({}, guesses=guesses)
        self.calibration = calibration
        self._lookup = RequestLookup(indexer, request, self.tokens, self.max_length, self.on_end)
        self._forced: Tokens = ()  # the tokens that must come next, as the latest outcome said
        self._misses = 0  # in a row, up to the latest outcome

        self.output = Output(request, end_tokens, decode)
        self.tracker = RequestTracker(request, self.mode, self.speculation.fallback, recorder)
        self._to_emit: tuple[Outcome, Times] | None = None  # from `commit` until `end_round`

    @property
    def decoding(self) -> bool:
        return self.target_state.phase is Phase.DECODE

    @property
    def room_to_draft(self) -> int:
        """The most tokens that a proposal can still add, since a round also adds a bonus token."""
        return self.max_length - len(self.tokens) - 1

    def kv_after(self, new_tokens: int) -> int:
        """The KV, in tokens, that a round reserves once the sequence has `new_tokens` more. A tree may use more."""
        return min(len(self.tokens) + new_tokens + self._lookahead + 1, self.max_length)

    def places_after(self, new_tokens: int, lookback: int) -> int:
        """The same for the recent store of sliding and recurrent layers. See `KvUsage`."""
        return min(self.kv_after(new_tokens), sequence_places(lookback, self._lookahead))

    def keep_to_lookahead(self) -> None:
        """Count forced tokens against the lookahead. The recent store has no places for a deeper proposal."""
        self._controls.max_depth = self._lookahead

    def page_hashes(self, size: int) -> tuple[int, ...]:
        """A hash for each page of the prompt that can be shared, over the salt and all tokens up to the page's end."""
        if self.request.scores_prompt:  # Its logprobs need a pass over the whole prompt.
            return ()
        if self._page_hashes is None:
            prompt, latest = self.request.prompt, hash(self.request.sampling.cache_salt)
            hashes = []
            for end in range(size, len(prompt), size):  # The last token is never shared, since it must run.
                latest = hash((latest, prompt[end - size : end]))
                hashes.append(latest)
            self._page_hashes = tuple(hashes)
        return self._page_hashes

    def begin_round(self, plan: RoundPlan, verifies_trees: bool) -> RoundState:
        tree = self.tree.force(self._forced)
        mode = plan.modes[self.mode]
        limits = self._controls.limits(mode, tree, self._misses, self.room_to_draft, self.decoding, verifies_trees)
        depth = max(limits.proposal.depth, limits.ahead.depth if limits.drafts_ahead else 0)
        lookup = self._lookup.find(depth, limits.shortest_match, tree.forced) if self._lookahead else None
        by_rank = (self.speculation.spread or Spread.BEST_FIRST).by_rank(self.calibration.acceptance.rate)
        tree = tree._replace(calibration=self.calibration, by_rank=by_rank, lookup=lookup)
        return RoundState(tree, limits, self.decoding)

    def commit(self, outcome: Outcome, times: Times) -> None:
        """Append a round's tokens, while the draft may still be running."""
        self.tokens += outcome.tokens
        self._forced = outcome.forced if self.speculation.fast_forwards else ()
        self.round += 1
        if self.round == 1:
            self.cached_tokens = outcome.cached
        if len(self.tokens) >= self.max_length or self.output.may_stop_within(outcome.tokens):
            self._emit(outcome, times)  # If they end the request, it must not be in the next round.
        elif self.round == 1:
            asyncio.get_running_loop().call_soon(self._emit, outcome, times)  # The first token waits for no draft.
        else:
            self._to_emit = outcome, times  # To detokenize now would delay the draft's reply and the next round.

    def end_round(self, tree: Tree, outcome: Outcome | None) -> None:
        """Keep what the round has grown of the tree, from the outcome's node on."""
        self.tree = tree.advance(outcome.tokens) if outcome else tree
        if outcome:
            self._misses = 0 if self.tree.hit else self._misses + 1
        if self._to_emit:
            asyncio.get_running_loop().call_soon(self._emit, *self._to_emit)
            self._to_emit = None

    def update(self, seen: int) -> Update:
        """The update for a model that has the first `seen` tokens. With 0, it opens the sequence."""
        sampling = None if seen else self._sampling
        if sampling and self.round:  # The prompt's logprobs came with the first outcome.
            sampling = replace(sampling, prompt_logprobs=None)
        return Update(self.id, self.round, len(self.tokens), tuple(self.tokens[seen:]), sampling, self.max_length)

    def finish(self, reason: FinishReason) -> None:
        if self.ended:
            return
        try:
            self.output.flush()
        except Exception as error:
            self._crash(error)
        else:
            if self.output.stopped:  # The text that was held back may have had a stop string.
                reason = FinishReason.STOP
            stats = self._leave(Ending(reason))
            stats.stop_word, stats.reasoning_tokens = self.output.stop_word, self.output.reasoning_tokens
            self.output.close((reason, stats))

    def fail(self, ending: Ending, error: str, kind: type[Exception] | None = None) -> None:
        """End with an error, which is of the ending's own kind unless another is given."""
        if not self.ended:
            self._leave(ending, error)
            self.output.close((kind or _ERRORS.get(ending, GenerationError))(error))

    def _emit(self, outcome: Outcome, times: Times) -> None:
        if self.ended:  # Its client may have left during the round.
            return
        try:
            kept = self.output.add(outcome)
            self.tracker.advanced(outcome, kept, times)
        except Exception as error:
            self._crash(error)
        if self.output.stopped:
            self.finish(FinishReason.STOP)
        elif len(self.tokens) >= self.max_length:
            self.finish(FinishReason.LENGTH)

    def _crash(self, error: Exception) -> None:
        logger.exception("a request's answer could not be made")
        self.fail(Ending.ERROR, f"the answer could not be made: {error}")

    def _leave(self, ending: Ending, error: str = "") -> Stats:
        self.ended = True
        self.on_end.close()
        return self.tracker.ended(ending, error)


def _max_tokens(request: Request) -> int:
    if request.max_tokens is None:
        return max(DEFAULT_MAX_TOKENS, request.min_tokens)
    return max(1, request.max_tokens)  # A prefill always ends in a token. The output drops it if none is wanted.


def _sampling(request: Request, config: SchedulerConfig, mode: Mode, end_tokens: frozenset[int]) -> Sampling:
    processors = replace(
        request.sampling.processors,
        min_tokens=request.min_tokens,
        end_tokens=tuple(end_tokens),
        prompt_length=len(request.prompt),
    )
    saguaro_c = 1.0 if mode == Mode.SD else config.saguaro_c  # Saguaro pays only where outcomes are predicted.
    return replace(request.sampling, processors=processors, acceptance=config.acceptance, saguaro_c=saguaro_c)
