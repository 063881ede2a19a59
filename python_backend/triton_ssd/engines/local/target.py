"""The target, on a decoder in this process."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.interface import NO_DRAWS, Prefilling, Result
from triton_ssd.engines.limits import check_sequence, unusable, verifiable
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.local.engine import LocalEngine, LocalSequence
from triton_ssd.engines.local.sampler import HostSampler, Picks, SampleQuery, Sampler
from triton_ssd.errors import DeadEndError, GenerationError
from triton_ssd.sampling.acceptance import Draws, accept
from triton_ssd.sampling.masks import IDLE_SECONDS
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import Outcome, PromptLogprobs, SequenceId
from triton_ssd.speculation.paths import MAX_LOOKAHEAD, Proposal, Tokens, shared_length

_SCORED_ROWS = 256  # The most rows of one prompt in a pass that scores it. This bounds the memory of their logits.
_SCORED_COST = 2  # A scored token counts as so many in a chunk, since the LM head may be a third of a model.


@dataclass
class _Scores:
    top: int
    count: int = 0
    rows: bytearray = field(default_factory=bytearray)

    def add(self, packed: NDArray[np.float32]) -> None:
        self.count += len(packed)
        self.rows += packed[:, : 1 + 2 * self.top].tobytes()


class _Sequence(LocalSequence):
    scores: _Scores | None = None  # while the prompt's logprobs are being computed

    def prefill(self, budget: int) -> int:
        """A prompt that is scored needs the logits of all its tokens, so it takes nothing from the cache."""
        if self.scores is None:
            return super().prefill(budget)
        self._commit_chunk(0, min(math.ceil(budget / _SCORED_COST), _SCORED_ROWS))
        return _SCORED_COST * self.unstored


class LocalTarget(LocalEngine[_Sequence]):
    @property
    def verifies_trees(self) -> bool:
        return self.decoder.runs_trees

    def check(self) -> None:
        """A local target has no process of its own that could fail."""

    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        check_sequence(tokens, max_length, self.decoder.vocab_size, self.decoder.max_context)
        state = self._open[sequence] = _Sequence(self.decoder, self._grammars, tokens, sampling)
        if sampling.prompt_logprobs is not None:
            state.scores = _Scores(min(sampling.prompt_logprobs, self.decoder.vocab_size))

    def verify(
        self, proposals: Mapping[SequenceId, Proposal], draws: Mapping[SequenceId, Draws] = NO_DRAWS
    ) -> dict[SequenceId, Result]:
        states = {sequence: self._open[sequence] for sequence in proposals}
        self._prefill(states.values())
        self._score(states.values())
        queries = {each: self._queries(states[each], proposals[each], draws.get(each, ())) for each in proposals}
        if not any(queries.values()):
            self._wait_for_a_mask(states.values())
        picked = iter(self._sample(list(chain.from_iterable(queries.values()))))
        results: dict[SequenceId, Result] = {}
        for sequence, asked in queries.items():
            answered = zip(asked, islice(picked, len(asked)), strict=True)
            rows = {path: (picks, row) for query, picks in answered for row, path in enumerate(query.paths())}
            results[sequence] = self._commit(sequence, rows) if rows else self._prefilling(states[sequence])
        # All the next masks have been begun by now, so the waits for them overlap.
        return {sequence: self._with_forced(sequence, result) for sequence, result in results.items()}

    def _with_forced(self, sequence: SequenceId, result: Result) -> Result:
        if isinstance(result, Outcome) and (forced := self._open[sequence].processor.forced(())):
            return replace(result, forced=forced)
        return result

    def _wait_for_a_mask(self, sequences: Iterable[_Sequence]) -> None:
        waiting = [state.processor.matcher for state in sequences if not state.pending]
        if waiting and waiting[0]:
            waiting[0].is_ready(IDLE_SECONDS)

    def _score(self, sequences: Iterable[_Sequence]) -> None:
        due = [(state, state.scores) for state in sequences if state.scores is not None and state.unstored]
        if not due:
            return
        queries, next_tokens = [], []
        for state, scores in due:
            queries.append(Query(state.context, (), len(state.context.tokens) - scores.count))
            # No token follows the prompt's last. A 0 stands in for one, and its row is dropped.
            after_chunk = state.pending[0] if state.pending else 0
            next_tokens += [*state.context.tokens[scores.count + 1 :], after_chunk]
        sampler: Sampler = self._device or HostSampler(self.decoder)
        packed = sampler.score(queries, next_tokens)
        for (state, scores), query in zip(due, queries, strict=True):
            rows, packed = np.split(packed, [query.count])
            scores.add(rows if state.pending else rows[:-1])
            state.context.commit(())  # This offers its KV to other sequences.

    def _prefilling(self, state: _Sequence) -> Prefilling:
        """The next round stores a chunk, and may first reuse the last two of a sequence with the same prefix."""
        state.context.commit(())  # This frees what no later row reads.
        state.spare = max(0, len(state.pending) - 4 * (self._prefill_chunk + MAX_LOOKAHEAD))
        return Prefilling(state.spare)

    def _queries(self, state: _Sequence, proposal: Proposal, draws: Draws) -> list[SampleQuery]:
        """A query for each leaf of the proposal, with a row for each node that no earlier one has."""
        if state.pending:
            return [state.query((), count=0)] if state.unstored else []
        if not self._has_mask(state):  # The rest of a prompt is stored meanwhile, or it would add to the next chunk.
            return [state.query((), count=0)] if state.unstored > 1 else []
        paths = verifiable(proposal, self.decoder.vocab_size) or ((),)
        shared = [-1, *(shared_length(*pair) for pair in pairwise(paths))]
        return [state.query(path, len(path) - depth, draws) for path, depth in zip(paths, shared, strict=True)]

    def _commit(self, sequence: SequenceId, rows: Mapping[Tokens, tuple[Picks, int]]) -> Result:
        state = self._open[sequence]
        if not (tokens := accept(list(rows), lambda path: rows[path][0].token(rows[path][1]))):
            return self._fail(sequence, drafted=len(rows) > 1)
        logprobs = []
        if state.sampling.logprobs is not None:
            for depth, token in enumerate(tokens):
                picks, row = rows[tokens[:depth]]
                logprobs.append(picks.logprobs(row, token))
        state.context.commit(tokens)
        state.processor.extend(tokens)
        of_prompt = PromptLogprobs(state.scores.top, bytes(state.scores.rows)) if state.scores else None
        outcome = Outcome(tokens, tuple(logprobs), state.cached, of_prompt)
        state.cached, state.scores = 0, None
        return outcome

    def _fail(self, sequence: SequenceId, drafted: bool) -> Result:
        state = self._open[sequence]
        tokens = tuple(state.context.tokens)
        if reason := state.processor.dead_end():
            return DeadEndError(reason)
        if not drafted:
            return GenerationError(unusable(len(tokens)))
        # A masked weight of 0 times a NaN is a NaN, so a drafted token may be to blame. Try again without it.
        self.close(sequence)
        self._open[sequence] = _Sequence(self.decoder, self._grammars, tokens, state.sampling)
        return Prefilling()
