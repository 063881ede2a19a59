"""One request's state in the orchestrator. Its token list is the only truth: KV is a cache of it."""

import logging
import secrets
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum, auto
from itertools import accumulate

from triton_ssd.errors import GenerationError, RequestError, UnavailableError
from triton_ssd.pipeline.answer import Answer
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.pipeline.observer import Ending, Observer
from triton_ssd.pipeline.record import Record
from triton_ssd.pipeline.request import DEFAULT_MAX_TOKENS, FinishReason, Request, Stats
from triton_ssd.pipeline.timing import Times
from triton_ssd.sampling.acceptance import Draws, untried
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.cache import CacheKey
from triton_ssd.speculation.controls import Controls
from triton_ssd.speculation.messages import Mode, Outcome, Proposal, Update
from triton_ssd.speculation.ngram import Match, NgramLookup
from triton_ssd.speculation.policy import Choice
from triton_ssd.speculation.prediction import Calibration
from triton_ssd.speculation.tactic import Tactic
from triton_ssd.text.detokenizer import Decode

logger = logging.getLogger(__name__)

_ERRORS = {
    Ending.INVALID: RequestError,
    Ending.UNAVAILABLE: UnavailableError,
    Ending.DEADLINE: GenerationError,
    Ending.ERROR: GenerationError,
}


class Phase(Enum):
    """What the target has of a sequence."""

    CLOSED = auto()  # nothing: it is new, preempted or lost
    READING = auto()  # all of its tokens, but not yet their KV: this is its prefill
    DECODING = auto()


class Sequence:
    def __init__(self, request: Request, config: SchedulerConfig, decode: Decode, observer: Observer) -> None:
        self.id = secrets.token_hex(16)
        self.request = request
        self.controls = Controls.merged(config.controls, request.speculation, request)  # The last one wins.
        self.tokens = list(request.prompt)
        max_tokens = request.max_tokens or max(DEFAULT_MAX_TOKENS, request.min_tokens)
        self.max_length = min(len(request.prompt) + max_tokens, config.max_context)
        self.round = 0
        self.phase = Phase.CLOSED
        self.spare_kv = 0  # in its prefill: tokens whose KV the next round will not store yet
        self.tactic = Tactic()  # for the current round, as are the next two
        self.match: Match | None = None  # if one was looked for
        self.proposal = Proposal()
        self.draws: Draws = ()  # for the next positions: the proposal's, unless an earlier one's are still untried
        self.calibration = Calibration()
        self.suspect = False  # Since its latest outcome, it was in a call that failed.
        self.lost = False  # Since then, the target has asked for a recompute.
        self.ended = False
        self.on_end = ExitStack()
        self._config = config
        self._longest_proposal = self.controls.longest_proposal(config.lookahead_ceiling)
        self._ngrams = NgramLookup()
        self._pages: tuple[int, ...] | None = None
        self._end_tokens = frozenset(request.stop_tokens).union(() if request.ignore_eos else config.end_tokens)
        self.answer = Answer(request, self._end_tokens, decode)
        self.record = Record(request, self.controls.mode or Mode.AUTO, observer)

    @property
    def decoding(self) -> bool:
        """Its prefill is over."""
        return self.phase is Phase.DECODING

    @property
    def wants_proposal(self) -> bool:
        """There is none while the target reads, so a first token waits for no draft."""
        return self.decoding and self.room_after(0) > 0

    @property
    def speculates(self) -> bool:
        """Whether branches are drafted for this round's outcomes."""
        return self.tactic.mode == Mode.SSD and self.wants_proposal

    def room_after(self, new_tokens: int) -> int:
        """For a proposal, once the sequence has grown so much."""
        room = self.max_length - len(self.tokens) - new_tokens - 1  # A round adds a bonus token too.
        return max(0, min(self._longest_proposal, room))

    def kv_after(self, new_tokens: int) -> int:
        """The most KV, in tokens, that a round can need once the sequence has grown so much."""
        return min(len(self.tokens) + new_tokens + self._longest_proposal + 1, self.max_length)

    def pages(self, size: int) -> tuple[int, ...]:
        """A hash for each page of the prompt that can be shared, over the salt and all tokens up to the page's end."""
        if self._pages is None:
            prompt, salt = self.request.prompt, hash(self.request.sampling.cache_salt)
            pages = (prompt[end - size : end] for end in range(size, len(prompt), size))  # The last token must run.
            self._pages = tuple(accumulate(pages, lambda before, page: hash((before, page)), initial=salt))[1:]
        return self._pages

    def needs_proposal_after(self, accepted: int, bonus: int) -> bool:
        return bonus not in self._end_tokens and self.room_after(accepted + 1) > 0

    def follow(self, choice: Choice) -> None:
        """Begin a round."""
        self.tactic, self.match = choice.tactic, None
        if self.decoding:
            self.record.followed(choice)
            if choice.needs_match:
                self.match = self._ngrams.match(self.tokens, self.room_after(0))

    def propose(self, proposal: Proposal) -> None:
        """Cut before any end token: the target picks it as the bonus token, and nothing after it is of use."""
        ends = (index for index, token in enumerate(proposal.tokens) if token in self._end_tokens)
        self.proposal = proposal.cut(min(self.room_after(0), next(ends, len(proposal.tokens))))
        self.draws = self.draws or self.proposal.draws

    def key(self, outcome: Outcome) -> CacheKey:
        """For an outcome of the current round."""
        return CacheKey(self.id, self.round, outcome.accepted, outcome.bonus)

    def update(self, seen: int) -> Update:
        """For a callee that has `seen` this many of the tokens."""
        sampling = None if seen else self._sampling()
        return Update(self.id, self.round, len(self.tokens), tuple(self.tokens[seen:]), sampling, self.max_length)

    def advance(self, outcome: Outcome, times: Times) -> Outcome:
        """Take a round's tokens, and say in the outcome whether the sequence ends with them."""
        if not self.ended:  # Its client may have left during the round.
            try:
                self._advance(outcome, times)
            except Exception as error:
                self._crash(error)
        return replace(outcome, ends=self.ended)

    def finish(self, reason: FinishReason) -> None:
        """End without an error."""
        if self.ended:
            return
        try:
            self.answer.flush()
        except Exception as error:
            self._crash(error)
        else:
            reason = FinishReason.STOP if self.answer.stopped else reason  # What was held back may have had a stop.
            self.answer.close((reason, self._leave(Ending(reason))))

    def fail(self, ending: Ending, error: str, kind: type[Exception] | None = None) -> None:
        """End with an error, which is of the ending's own kind unless another is given."""
        if not self.ended:
            self._leave(ending, error)
            self.answer.close((kind or _ERRORS[ending])(error))

    def _sampling(self) -> Sampling:
        request, config = self.request, self._config
        shaping = replace(
            request.sampling.shaping,
            min_tokens=request.min_tokens,
            end_tokens=tuple(self._end_tokens),
            prompt_length=len(request.prompt),
        )
        return replace(request.sampling, shaping=shaping, acceptance=config.acceptance, saguaro_c=config.saguaro_c)

    def _advance(self, outcome: Outcome, times: Times) -> None:
        tokens = outcome.tokens(self.proposal.tokens)
        kept = self.answer.add(tokens, outcome.logprobs)
        self.tokens += tokens
        self.draws = untried(self.draws, tokens)
        self.round += 1
        self.calibration.learn(self.proposal, outcome.accepted)
        self.record.advanced(len(self.proposal.tokens), outcome, kept, times)
        if self.answer.stopped:
            self.finish(FinishReason.STOP)
        elif len(self.tokens) >= self.max_length:
            self.finish(FinishReason.LENGTH)

    def _crash(self, error: Exception) -> None:
        logger.exception("a request's answer could not be made")
        self.fail(Ending.ERROR, f"the answer could not be made: {error}")

    def _leave(self, ending: Ending, error: str = "") -> Stats:
        self.ended = True
        self.on_end.close()
        return self.record.ended(ending, error)
