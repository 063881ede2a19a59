"""The target by the *drafter method*: a sequence is one long request, and a round is one decode step.

TensorRT-LLM's loop runs on its own. It stops only in our drafter, which waits until every request that decodes has a
proposal. By then the step's batch is fixed, so a new sequence joins one round later.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from triton_ssd.engines.interface import NO_DRAWS, Prefilling, Result
from triton_ssd.engines.trtllm.base import Held, SessionTarget, outcome_of
from triton_ssd.engines.trtllm.link import Ended, Order, Orders, Pick, Progress, Report
from triton_ssd.engines.trtllm.session import Job
from triton_ssd.errors import GenerationError
from triton_ssd.sampling.acceptance import Draws
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import SequenceId
from triton_ssd.speculation.paths import Proposal, Tokens


@dataclass(kw_only=True)
class _Request(Held):
    """Its tokens are the worker's, which can be ahead of the outcomes: a prefill picks one whatever was proposed."""

    max_length: int
    tag: int = 0
    decoding: bool = False
    cached: int | None = None  # None until TensorRT-LLM has told
    ahead: tuple[Pick, ...] = ()  # the last of its tokens, which no outcome has had yet
    ended: GenerationError | None = None  # why no more will come

    def order(self, proposal: Tokens) -> Order:
        return Order(len(self.tokens), proposal[len(self.ahead) :] if self.needs_step(proposal) else ())

    def needs_step(self, proposal: Tokens) -> bool:
        return not self.ended and proposal[: len(self.ahead)] == tuple(pick.token for pick in self.ahead)

    def result(self, proposal: Tokens) -> Result:
        if self.needs_step(proposal):
            return Prefilling()
        if (outcome := outcome_of(proposal, self.ahead)) is None:
            assert self.ended  # or it would need a step
            return self.ended
        self.ahead = self.ahead[outcome.accepted + 1 :]
        cached, self.cached = self.cached or 0, 0
        return replace(outcome, cached=cached)


class DrafterTarget(SessionTarget[_Request]):
    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        self._check(tokens, max_length)
        self._submit(request := _Request(tokens, sampling, max_length=max_length))
        self._open[sequence] = request

    def close(self, sequence: SequenceId) -> None:
        request = self._open.pop(sequence)
        if len(request.tokens) < request.max_length:  # or else it has ended by itself
            self._session.abort(request.tag)
        self._send({})

    def verify(
        self, proposals: Mapping[SequenceId, Proposal], draws: Mapping[SequenceId, Draws] = NO_DRAWS
    ) -> dict[SequenceId, Result]:
        chains = self._chains(proposals)
        if self._needs_step(chains):
            self._send(chains)
            while not self._take(self._session.receive()) and self._needs_step(chains):
                pass
        return {sequence: self._open[sequence].result(proposal) for sequence, proposal in chains.items()}

    def _needs_step(self, proposals: Mapping[SequenceId, Tokens]) -> bool:
        return any(self._open[sequence].needs_step(proposal) for sequence, proposal in proposals.items())

    def _submit(self, request: _Request) -> None:
        steps = max(1, request.max_length - len(request.tokens))
        request.tag, request.decoding = self._session.submit(Job(request.tokens, request.sampling, steps)), False

    def _send(self, proposals: Mapping[SequenceId, Tokens]) -> None:
        orders = {
            request.tag: request.order(proposals[sequence]) if request.decoding and sequence in proposals else None
            for sequence, request in self._open.items()
            if not request.ended
        }
        self._session.link.send(Orders(self._session.issued, orders))

    def _take(self, event: Report | Ended) -> bool:
        """Whether it was a step of open sequences."""
        requests = {request.tag: request for request in self._open.values() if not request.ended}
        if not isinstance(event, Ended):
            for tag in event.keys() & requests:
                self._advance(requests[tag], event[tag])
            return bool(event.keys() & requests)
        if request := requests.get(event.tag):
            if event.error:  # It fails the whole batch, so the orchestrator must find the sequence to blame.
                raise RuntimeError(event.error)
            request.ended = GenerationError(
                f"TensorRT-LLM ended the sequence at {len(request.tokens)} of {request.max_length} tokens; "
                "its KV cache may be smaller than the server's --max-context"
            )
        return False

    def _advance(self, request: _Request, progress: Progress) -> None:
        request.cached = progress.cached if request.cached is None else request.cached
        if progress.picks:
            request.tokens += tuple(pick.token for pick in progress.picks)
            request.ahead, request.decoding = request.ahead + progress.picks, True
        elif progress.picks is not None:
            self._session.abort(request.tag)
            if request.decoding:  # A masked weight of 0 times a NaN is a NaN, so a drafted token may be to blame.
                self._submit(request)
            else:
                request.ended = self._failure(request)
