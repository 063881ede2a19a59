"""The target by the *fan method*, on the public API alone: a round is a request of one token for each of its rows.

Each of those sends the whole sequence, and is a prefill, which runs without a CUDA graph. They share the prefix cache,
but the public API does not tell how much they reuse, so `cached_tokens` stays 0.
"""

from collections.abc import Mapping, Sequence
from itertools import islice, takewhile

from triton_ssd.engines.external.link import Job
from triton_ssd.engines.external.session import SessionTarget, unusable_row
from triton_ssd.engines.interface import NO_DRAWS, Prefilling, Result
from triton_ssd.engines.limits import check_sequence
from triton_ssd.engines.trtllm.session import Answer, Prefix, TrtllmSession
from triton_ssd.sampling.acceptance import Draws
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import Outcome, SequenceId
from triton_ssd.speculation.paths import Proposal, Tokens, shared_length


class FanTarget(SessionTarget[TrtllmSession, Prefix]):
    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        check_sequence(tokens, max_length, self._session.vocab_size, self._max_context)
        self._open[sequence] = Prefix(tokens, sampling)

    def verify(
        self, proposals: Mapping[SequenceId, Proposal], draws: Mapping[SequenceId, Draws] = NO_DRAWS
    ) -> dict[SequenceId, Result]:
        chains = self._chains(proposals)
        jobs = {sequence: self._jobs(self._open[sequence], proposal) for sequence, proposal in chains.items()}
        answers = iter(self._session.run([job for own in jobs.values() for job in own]))
        return {
            sequence: self._commit(self._open[sequence], chains[sequence], list(islice(answers, len(own))))
            for sequence, own in jobs.items()
        }

    def _jobs(self, held: Prefix, proposal: Tokens) -> list[Job]:
        if chunk := held.next_chunk(self._capacity.prefill_chunk):
            return [chunk]
        return [Job(held.tokens + proposal[:row], held.sampling, steps=1) for row in range(len(proposal) + 1)]

    def _commit(self, held: Prefix, proposal: Tokens, answers: Sequence[Answer]) -> Result:
        if held.prefilled < len(held.tokens):
            return Prefilling()
        rows = [answer.steps[0] for answer in takewhile(lambda answer: answer.steps, answers)]
        if not rows:
            return unusable_row(held, answers[0].dead_end)
        picks = tuple(row.tokens[0] for row in rows)
        kept = rows[: shared_length(proposal, picks) + 1]
        logprobs = tuple(own for row in kept for own in row.logprobs)
        outcome = Outcome(picks[: len(kept)], logprobs, forced=kept[-1].forced)
        held.tokens += outcome.tokens
        held.prefilled = len(held.tokens)
        return outcome
