"""The target on an engine that takes our proposals: a sequence is one long request, and a round is one step."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from triton_ssd.engines.external.link import Ended, Job, Order, Orders, Report, StepOutput
from triton_ssd.engines.external.session import OpenSequence, Session, SessionTarget, unusable_row
from triton_ssd.engines.interface import NO_DRAWS, Prefilling, Result
from triton_ssd.engines.limits import check_sequence
from triton_ssd.errors import GenerationError
from triton_ssd.sampling.acceptance import Draws
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import Logprobs, Outcome, PromptLogprobs, SequenceId
from triton_ssd.speculation.paths import Proposal, Tokens, shared_length


@dataclass(kw_only=True)
class _Request(OpenSequence):
    """Its tokens are the worker's, which can be ahead of the outcomes: a prefill picks one whatever was proposed."""

    tokens: list[int] = field(kw_only=False)  # A tuple would be copied in every round.
    max_length: int
    tag: int = 0
    decoding: bool = False
    cached: int | None = None  # None until the engine has told
    scores: PromptLogprobs | None = None  # the prompt's, until an outcome has returned them
    ahead: Tokens = ()  # the last of its tokens, which no outcome has returned yet
    logprobs: tuple[Logprobs, ...] = ()  # of those tokens, if the request asks
    forced: Tokens = ()  # what a grammar forces after them
    retried_at: int = 0  # its length when it was last submitted again
    ended: GenerationError | None = None  # why no more tokens will come

    def order(self, proposal: Tokens) -> Order:
        rest = proposal[len(self.ahead) :] if self.needs_step(proposal) else ()
        return len(self.tokens), rest

    def needs_step(self, proposal: Tokens) -> bool:
        """Whether the proposal agrees with all tokens so far, so that only a step can decide its outcome."""
        return not self.ended and proposal[: len(self.ahead)] == self.ahead

    def add(self, output: StepOutput) -> None:
        self.tokens += output.tokens
        self.ahead += output.tokens
        self.logprobs += output.logprobs
        self.forced = output.forced
        if not self.decoding and self.sampling.prompt_logprobs is not None:
            self.scores = output.scores
            self.sampling = replace(self.sampling, prompt_logprobs=None)  # A retry must not score the prompt again.
        self.decoding = True
        if len(self.tokens) >= self.max_length:
            self.ended = GenerationError(f"the sequence has reached its greatest length, {self.max_length} tokens")

    def result(self, proposal: Tokens) -> Result:
        if self.needs_step(proposal):
            return Prefilling()
        if not self.ahead:
            assert self.ended  # Otherwise it would need a step.
            return self.ended
        count = shared_length(proposal, self.ahead) + 1
        forced = self.forced if count >= len(self.ahead) else ()
        outcome = Outcome(self.ahead[:count], self.logprobs[:count], self.cached or 0, self.scores, forced)
        self.ahead, self.logprobs = self.ahead[count:], self.logprobs[count:]
        self.cached, self.scores = 0, None
        return outcome


class SteppedTarget(SessionTarget[Session, _Request]):
    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        check_sequence(tokens, max_length, self._session.vocab_size, self._max_context)
        request = _Request(list(tokens), sampling, max_length=max_length)
        self._submit(request)
        self._open[sequence] = request

    def close(self, sequence: SequenceId) -> None:
        request = self._open.pop(sequence)
        if not request.ended:
            self._session.abort(request.tag)
        self._order({})

    def verify(
        self, proposals: Mapping[SequenceId, Proposal], draws: Mapping[SequenceId, Draws] = NO_DRAWS
    ) -> dict[SequenceId, Result]:
        chains = self._chains(proposals)
        if self._needs_step(chains):
            self._order(chains)
            has_stepped = False
            while not has_stepped and self._needs_step(chains):
                has_stepped = self._take(self._session.receive())
        return {sequence: self._open[sequence].result(proposal) for sequence, proposal in chains.items()}

    def _needs_step(self, proposals: Mapping[SequenceId, Tokens]) -> bool:
        return any(self._open[sequence].needs_step(proposal) for sequence, proposal in proposals.items())

    def _submit(self, request: _Request, skip_prefix_cache: bool = False) -> None:
        steps = max(1, request.max_length - len(request.tokens))
        job = Job(tuple(request.tokens), request.sampling, steps, skip_prefix_cache=skip_prefix_cache)
        request.tag = self._session.submit(job)
        request.decoding = False

    def _order(self, proposals: Mapping[SequenceId, Tokens]) -> None:
        orders = {
            request.tag: request.order(proposals[sequence]) if request.decoding and sequence in proposals else None
            for sequence, request in self._open.items()
            if not request.ended
        }
        self._session.order(Orders(self._session.issued, orders))

    def _take(self, event: Report | Ended) -> bool:
        """Applies the event, and says whether it was this round's step, and not a late one of closed sequences."""
        requests = {request.tag: request for request in self._open.values() if not request.ended}
        if not isinstance(event, Ended):
            for tag in event.keys() & requests:
                self._advance(requests[tag], event[tag])
            return not event or bool(event.keys() & requests)
        if request := requests.get(event.tag):
            if event.error:
                raise RuntimeError(event.error)
            request.ended = GenerationError(
                f"{self._session.name} ended the sequence at {len(request.tokens)} of {request.max_length} tokens; "
                "its KV cache may be smaller than the server's --max-context"
            )
        return False

    def _advance(self, request: _Request, output: StepOutput) -> None:
        if output.error:  # It fails the whole batch, so the orchestrator must find the sequence to blame.
            raise RuntimeError(output.error)
        if output.length != len(request.tokens) and output.picks is not None:
            raise RuntimeError(
                f"{self._session.name} holds {output.length} tokens of a sequence that has {len(request.tokens)}"
            )
        if request.cached is None:
            request.cached = output.cached
        if output.picks:
            request.add(output)
        elif output.picks is not None:
            self._retry_or_fail(request, output)

    def _retry_or_fail(self, request: _Request, output: StepOutput) -> None:
        """A masked weight of 0 times a NaN is a NaN, so a drafted token or a cached prefix may be to blame."""
        self._session.abort(request.tag, corrupted=not output.dead_end)
        may_be_innocent = not output.dead_end and (request.decoding or output.cached)
        if may_be_innocent and request.retried_at != len(request.tokens):
            request.retried_at = len(request.tokens)
            self._submit(request, skip_prefix_cache=True)
        else:
            request.ended = unusable_row(request, output.dead_end)
