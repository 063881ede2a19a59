"""The target, on a decoder in this process."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np

from triton_ssd.engines.interface import NO_DRAWS, Prefilling, Result
from triton_ssd.engines.limits import check_sequence, unusable, verifiable
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.local.engine import LocalEngine, LocalSequence, PromptScores
from triton_ssd.engines.local.sampler import HostSampler, Picks, SampleQuery, Sampler
from triton_ssd.errors import DeadEndError, GenerationError
from triton_ssd.sampling.acceptance import Draws, accept
from triton_ssd.sampling.masks import IDLE_SECONDS
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import Outcome, PromptLogprobs, SequenceId
from triton_ssd.speculation.paths import MAX_LOOKAHEAD, Proposal, Tokens, shared_length


class LocalTarget(LocalEngine):
    @property
    def verifies_trees(self) -> bool:
        return self.decoder.runs_trees

    def check(self) -> None:
        """It has no process of its own."""

    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        check_sequence(tokens, max_length, self.decoder.vocab_size, self.decoder.max_context)
        self._start(sequence, tokens, sampling)

    def _start(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling) -> None:
        super()._start(sequence, tokens, sampling)
        if sampling.prompt_logprobs is not None:
            self._open[sequence].scores = PromptScores(min(sampling.prompt_logprobs, self.decoder.vocab_size))

    def verify(
        self, proposals: Mapping[SequenceId, Proposal], draws: Mapping[SequenceId, Draws] = NO_DRAWS
    ) -> dict[SequenceId, Result]:
        self._prefill_chunk_of((self._open[sequence] for sequence in proposals), self._prefill_chunk)
        self._score(self._open[sequence] for sequence in proposals)
        queries = {each: self._queries(self._open[each], proposals[each], draws.get(each, ())) for each in proposals}
        if not any(queries.values()):
            self._wait_for_a_mask(self._open[sequence] for sequence in proposals)
        picked = iter(self._sample([query for own in queries.values() for query in own]))
        results: dict[SequenceId, Result] = {}
        for sequence, own in queries.items():
            pairs = zip(own, islice(picked, len(own)), strict=True)
            rows = {path: (picks, row) for query, picks in pairs for row, path in enumerate(query.paths())}
            results[sequence] = self._commit(sequence, rows) if rows else self._prefilling(self._open[sequence])
        # All the next masks have been begun by now, so the waits for them overlap.
        return {sequence: self._with_forced(sequence, result) for sequence, result in results.items()}

    def _with_forced(self, sequence: SequenceId, result: Result) -> Result:
        if isinstance(result, Outcome) and (forced := self._open[sequence].processor.forced(())):
            return replace(result, forced=forced)
        return result

    def _wait_for_a_mask(self, sequences: Iterable[LocalSequence]) -> None:
        waiting = [held.processor.matcher for held in sequences if not held.pending]
        if waiting and waiting[0]:
            waiting[0].is_ready(IDLE_SECONDS)

    def _score(self, sequences: Iterable[LocalSequence]) -> None:
        """Run the new chunk of each prompt that is being scored. Only a few numbers of each row are kept."""
        if not (due := [(held, held.scores) for held in sequences if held.scores is not None and held.unstored]):
            return
        queries = [Query(held.context, (), len(held.context.tokens) - scores.count) for held, scores in due]
        # No token follows the prompt's last. A 0 stands in for one, and its row is dropped.
        tokens = [(*held.context.tokens[scores.count + 1 :], *(held.pending[:1] or (0,))) for held, scores in due]
        sampler: Sampler = self._device or HostSampler(self.decoder)
        packed = sampler.score(queries, [token for own in tokens for token in own])
        for (held, scores), query in zip(due, queries, strict=True):
            own, packed = np.split(packed, [query.count])
            scores.add(own if held.pending else own[:-1])
            held.context.commit(())  # which offers its KV to other sequences

    def _prefilling(self, held: LocalSequence) -> Prefilling:
        """A round stores a chunk, after taking over what a sequence with the same prefix stored in the last two."""
        held.context.commit(())  # which frees what no later row reads
        held.spare = max(0, len(held.pending) - 4 * (self._prefill_chunk + MAX_LOOKAHEAD))
        return Prefilling(held.spare)

    def _queries(self, held: LocalSequence, proposal: Proposal, draws: Draws) -> list[SampleQuery]:
        """One for each leaf, with a row for each node that no earlier one has."""
        if held.pending:
            return [held.query((), count=0)] if held.unstored else []
        if not self._has_mask(held):  # The rest of a prompt is stored meanwhile, or it would add to the next chunk.
            return [held.query((), count=0)] if held.unstored > 1 else []
        paths = verifiable(proposal, self.decoder.vocab_size) or ((),)
        shared = [-1, *(shared_length(*pair) for pair in pairwise(paths))]
        return [held.query(path, len(path) - depth, draws) for path, depth in zip(paths, shared, strict=True)]

    def _commit(self, sequence: SequenceId, rows: Mapping[Tokens, tuple[Picks, int]]) -> Result:
        held = self._open[sequence]
        if not (tokens := accept(list(rows), lambda path: rows[path][0].token(rows[path][1]))):
            return self._fail(sequence, drafted=len(rows) > 1)
        walked = [] if held.sampling.logprobs is None else [rows[tokens[:depth]] for depth in range(len(tokens))]
        logprobs = tuple(picks.logprobs(row, token) for (picks, row), token in zip(walked, tokens, strict=False))
        held.context.commit(tokens)
        held.processor.extend(tokens)
        of_prompt = PromptLogprobs(held.scores.top, bytes(held.scores.rows)) if held.scores else None
        outcome = Outcome(tokens, logprobs, held.cached, of_prompt)
        held.cached, held.scores = 0, None
        return outcome

    def _fail(self, sequence: SequenceId, drafted: bool) -> Result:
        held = self._open[sequence]
        tokens = tuple(held.context.tokens)
        if reason := held.processor.dead_end():
            return DeadEndError(reason)
        if not drafted:
            return GenerationError(unusable(len(tokens)))
        # A masked weight of 0 times a NaN is a NaN, so a drafted token may be to blame. Try again without it.
        self.close(sequence)
        self._start(sequence, tokens, replace(held.sampling, prompt_logprobs=None))  # A first round has no draft.
        return Prefilling()
