"""The draft. TensorRT-LLM has no tree call, so each stem is a request. They share their prefix through its cache."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace

from triton_ssd.engines.interface import Advice
from triton_ssd.engines.limits import readable
from triton_ssd.engines.trtllm.base import Prefix, SessionEngine
from triton_ssd.engines.trtllm.session import Answer, Job
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import MAX_LOOKAHEAD, Proposal, SequenceId, Stem, Tokens


class RequestDraft(SessionEngine[Prefix]):
    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        self._open[sequence] = Prefix(readable(tokens, self._session.vocab_size), replace(sampling, logprobs=None))

    def extend(self, sequence: SequenceId, tokens: Tokens) -> None:
        held, tokens = self._open[sequence], readable(tokens, self._session.vocab_size)
        if held.read == len(held.tokens) and len(tokens) <= MAX_LOOKAHEAD + 1:  # A round's never hold a proposal up.
            held.read += len(tokens)
        held.tokens += tokens

    def draft(self, stems: Sequence[Stem], advice: Callable[[], Advice]) -> list[Proposal]:
        named = {stem.sequence: self._open[stem.sequence] for stem in stems}
        fitting = {sequence: held for sequence, held in named.items() if len(held.tokens) < self._max_context}
        chunks = [job for held in fitting.values() if (job := held.next_chunk(self._capacity.prefill_chunk))]
        read = {sequence: held for sequence, held in fitting.items() if held.read == len(held.tokens)}
        jobs = dict(self._jobs(stems, read, advice().wanted))
        answers = dict(zip(jobs, self._session.run([*jobs.values(), *chunks]), strict=False))
        return [_proposal(answers.get(index, ())) for index in range(len(stems))]

    def _jobs(
        self, stems: Sequence[Stem], read: Mapping[SequenceId, Prefix], wanted: Container[int]
    ) -> Iterator[tuple[int, Job]]:
        """By stem. The likeliest come first, and get the last free KV: TensorRT-LLM would make the call wait for it."""
        room = self._capacity.kv_tokens - sum(len(held.tokens) for held in read.values())
        for index, stem in enumerate(stems):
            if index in wanted and (held := read.get(stem.sequence)):
                tokens = held.tokens + readable(stem.tokens, self._session.vocab_size)
                steps = min(stem.steps, self._max_context - len(tokens))
                if 0 < steps <= room - len(stem.tokens):
                    room -= len(stem.tokens) + steps
                    yield index, Job(tokens, held.sampling, steps, stem.top_n)


def _proposal(picks: Answer) -> Proposal:
    return Proposal(tuple(pick.token for pick in picks), tuple(pick.candidates for pick in picks if pick.candidates))
