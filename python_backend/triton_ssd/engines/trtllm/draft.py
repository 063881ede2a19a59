"""The draft. TensorRT-LLM has no tree call, so each of the best nodes is a request, which goes on by its own picks.

The requests share their prefix through its cache. Each sends the whole sequence, and runs to its end even if the target
is waiting. So this draft runs on the nodes of lookup, but on no guessed ones, and takes a step for each forced token.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from triton_ssd.engines.external.link import Job, StepOutput
from triton_ssd.engines.external.session import SessionEngine
from triton_ssd.engines.limits import reachable, readable
from triton_ssd.engines.trtllm.session import Prefix, TrtllmSession
from triton_ssd.sampling.acceptance import Expansion
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.growth import first_step, likely_steps
from triton_ssd.speculation.messages import DraftRequest, DraftResult, SequenceId
from triton_ssd.speculation.paths import MAX_LOOKAHEAD, Expansions, Tokens


class RequestDraft(SessionEngine[TrtllmSession, Prefix]):
    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        self._open[sequence] = Prefix(readable(tokens, self._session.vocab_size), replace(sampling, logprobs=None))

    def extend(self, sequence: SequenceId, tokens: Tokens) -> None:
        held = self._open[sequence]
        tokens = readable(tokens, self._session.vocab_size)
        # The tokens of one round are prefilled along with the next nodes, and need no call of their own.
        if held.prefilled == len(held.tokens) and len(tokens) <= MAX_LOOKAHEAD + 1:
            held.prefilled += len(tokens)
        held.tokens += tokens

    def grow(self, request: DraftRequest, stopped: Callable[[], bool]) -> DraftResult:
        """A request runs to its end, so the steps are fixed beforehand."""
        named = {sequence: self._open[sequence] for sequence in request.frontiers}
        fitting = {sequence: held for sequence, held in named.items() if len(held.tokens) < self._max_context}
        chunks = [job for held in fitting.values() if (job := held.next_chunk(self._capacity.prefill_chunk))]
        ready = {sequence: held for sequence, held in fitting.items() if held.prefilled == len(held.tokens)}
        jobs = dict(self._jobs(request, ready))
        expansions: dict[SequenceId, Expansions] = {sequence: {} for sequence in ready}
        for (sequence, path), answer in zip(jobs, self._session.run([*jobs.values(), *chunks]), strict=False):
            expansions[sequence] |= _expansions(path, answer.steps)
        return DraftResult(expansions, max((job.steps for job in jobs.values()), default=0))

    def _jobs(
        self, request: DraftRequest, ready: Mapping[SequenceId, Prefix]
    ) -> Iterator[tuple[tuple[SequenceId, Tokens], Job]]:
        """The likeliest nodes get the free KV first. A job beyond it would make the whole call wait."""
        frontiers = {
            name: reachable(request.frontiers[name], self._max_context - len(held.tokens) - 1, self._session.vocab_size)
            for name, held in ready.items()
        }
        rows = first_step(replace(request, frontiers=frontiers))
        most = likely_steps(rows, request)
        nodes = sorted(((name, node) for name, own in rows.items() for node in own), key=lambda each: -each[1].score)
        room = self._capacity.kv_tokens - sum(len(held.tokens) for held in ready.values())
        for sequence, (_, path) in nodes:
            held = ready[sequence]
            steps = min(most, frontiers[sequence].bounds.depth + 1 - len(path))
            if 0 < steps <= room - len(path):
                room -= len(path) + steps
                yield (sequence, path), Job(held.tokens + path, held.sampling, steps, wants_candidates=True)


def _expansions(path: Tokens, steps: tuple[StepOutput, ...]) -> Expansions:
    tokens = tuple(token for step in steps for token in step.tokens)
    candidates = (own for step in steps for own in step.candidates)
    return {path + tokens[:depth]: Expansion(own) for depth, own in enumerate(candidates) if own}
