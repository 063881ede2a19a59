"""Target and draft on a decoder in this process: the part that the native and transformers engines share."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.interface import NO_DRAWS, Prefilling, Result
from triton_ssd.engines.limits import affordable, check_sequence, reachable, readable, spare_room, unusable, verifiable
from triton_ssd.engines.local.decoder import Context, Decoder, Query
from triton_ssd.engines.local.sampler import DeviceDecoder, HostSampler, Picks, SampleQuery, Sampler
from triton_ssd.engines.local.shortlist import Shortlist
from triton_ssd.errors import DeadEndError, GenerationError
from triton_ssd.sampling.acceptance import Draws, Expansion, accept
from triton_ssd.sampling.grammar import Grammars
from triton_ssd.sampling.masks import IDLE_SECONDS, LEAST_PATIENCE_SECONDS
from triton_ssd.sampling.processor import LogitsProcessor
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.growth import grow
from triton_ssd.speculation.guesses import Guesses
from triton_ssd.speculation.messages import DraftRequest, DraftResult, KvUsage, Outcome, PromptLogprobs, SequenceId
from triton_ssd.speculation.paths import MAX_DEPTH, MAX_LOOKAHEAD, Proposal, Tokens, shared_length

_SCORED_ROWS = 256  # of one prompt in one pass, which bounds the memory of their logits
_SCORED_COST = 2  # in plain tokens of a prefill, which need no logits. The output layer may be a third of a model.
_PATIENCE_SHARE = 0.1  # A pass waits for one sequence's masks for this share of the previous pass, if that is long.


@dataclass
class _Scores:
    """Of a prompt's tokens so far, from its second on."""

    top: int
    count: int = 0
    rows: bytearray = field(default_factory=bytearray)

    def add(self, packed: NDArray[np.float32]) -> None:
        self.count += len(packed)
        self.rows += packed[:, : 1 + 2 * self.top].tobytes()


@dataclass(eq=False)
class _Sequence:
    context: Context
    sampling: Sampling
    processor: LogitsProcessor
    pending: Tokens  # committed tokens that the context gets a chunk at a time
    cached: int = 0
    spare: int = 0  # of the pending tokens: those whose room the orchestrator may lend to others for the next round
    guesses: Guesses | None = None  # only in a draft, as is the next
    shortlist: Shortlist | None = None
    scores: _Scores | None = None  # only in a target, while it scores the prompt

    def prefill(self, budget: int) -> int:
        """Take what is cached, and then tokens until the next pass costs the budget. Says what it costs."""
        if self.scores is None:
            # Logits are not cached, so the last token must run. To reuse spare tokens would fill room that is lent.
            reused = self.context.reuse(self.pending[: -1 - self.spare])
            cost, most = 1, budget
        else:
            reused, cost = 0, _SCORED_COST
            most = min(math.ceil(budget / cost), _SCORED_ROWS)
        most = max(0, most - self.unstored)  # The draft may have had no room for its last chunk.
        chunk, self.pending = self.pending[reused : reused + most], self.pending[reused + most :]
        self.context.commit(chunk)
        self.cached += reused
        return cost * self.unstored

    def query(self, suffix: Tokens, count: int, draws: Draws = ()) -> SampleQuery:
        spans = self.shortlist.after(suffix).spans if self.shortlist else None
        return SampleQuery(Query(self.context, suffix, count, spans), self.sampling, self.processor, draws)

    @property
    def unstored(self) -> int:
        return max(0, len(self.context.tokens) - self.context.stored)


class _LocalEngine:
    def __init__(
        self, decoder: Decoder[Any], prefill_chunk: int | None = None, grammars: Grammars | None = None
    ) -> None:
        self.decoder = decoder
        self._grammars = grammars
        self._device = decoder if isinstance(decoder, DeviceDecoder) else None
        self._prefill_chunk = prefill_chunk or decoder.max_context
        self._open: dict[SequenceId, _Sequence] = {}
        self._shortest_first = cycle((False, True))
        self._patience = LEAST_PATIENCE_SECONDS

    @property
    def pass_seconds(self) -> float:
        return self.decoder.pass_seconds

    def usage(self) -> KvUsage:
        return self.decoder.usage()

    def close(self, sequence: SequenceId) -> None:
        self._open.pop(sequence).context.close()

    def shutdown(self) -> None:
        for sequence in list(self._open):
            self.close(sequence)

    def _start(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling) -> None:
        processor = LogitsProcessor(sampling.processors, self.decoder.vocab_size, self._grammars)
        processor.extend(tokens)
        self._open[sequence] = _Sequence(self.decoder.open((), sampling.cache_salt), sampling, processor, tokens)

    def _prefill_chunk_of(self, sequences: Iterable[_Sequence], budget: int) -> None:
        """The oldest and the shortest go first in turn, so a long prompt neither starves nor blocks the others."""
        waiting = [sequence for sequence in sequences if sequence.pending]
        if len(waiting) > 1 and next(self._shortest_first):
            waiting.sort(key=lambda sequence: len(sequence.pending))
        for sequence in waiting:
            budget -= sequence.prefill(budget)

    def _sample(self, queries: Sequence[SampleQuery], ranks: bool = False) -> Sequence[Picks]:
        """Only the host knows the rejection rule, and one pass serves all the queries."""
        rejects = any(each.sampling.rejects for each in queries)
        sampler: Sampler = self._device if self._device and not rejects else HostSampler(self.decoder)
        if not queries:
            return []
        before = self.pass_seconds
        picks = sampler.sample(queries, ranks)
        self._patience = max(LEAST_PATIENCE_SECONDS, _PATIENCE_SHARE * (self.pass_seconds - before))
        return picks

    def _has_mask(self, held: _Sequence) -> bool:
        """Whether the next token can be picked. This also renews the patience for the masks of the coming pass."""
        if not (matcher := held.processor.matcher):
            return True
        matcher.set_patience(self._patience)
        return matcher.is_ready()


class LocalTarget(_LocalEngine):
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
            self._open[sequence].scores = _Scores(min(sampling.prompt_logprobs, self.decoder.vocab_size))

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

    def _wait_for_a_mask(self, sequences: Iterable[_Sequence]) -> None:
        waiting = [held.processor.matcher for held in sequences if not held.pending]
        if waiting and waiting[0]:
            waiting[0].is_ready(IDLE_SECONDS)

    def _score(self, sequences: Iterable[_Sequence]) -> None:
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

    def _prefilling(self, held: _Sequence) -> Prefilling:
        """A round stores a chunk, after taking over what a sequence with the same prefix stored in the last two."""
        held.context.commit(())  # which frees what no later row reads
        held.spare = max(0, len(held.pending) - 4 * (self._prefill_chunk + MAX_LOOKAHEAD))
        return Prefilling(held.spare)

    def _queries(self, held: _Sequence, proposal: Proposal, draws: Draws) -> list[SampleQuery]:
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


class LocalDraft(_LocalEngine):
    def __init__(
        self,
        decoder: Decoder[Any],
        prefill_chunk: int | None = None,
        grammars: Grammars | None = None,
        shortlists: bool = False,
    ) -> None:
        super().__init__(decoder, prefill_chunk, grammars)
        self._shortlists = shortlists

    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        if not self._grammars:  # Its proposals only get worse.
            sampling = replace(sampling, processors=replace(sampling.processors, grammar="", thought=None))
        self._start(sequence, tokens := readable(tokens, self.decoder.vocab_size), sampling)
        self._open[sequence].guesses = Guesses(sampling).after(tokens)
        processors = sampling.processors
        favours_rare_tokens = (
            sampling.temperature > 1 or processors.grammar or processors.allowed_tokens or processors.logit_bias
        )
        if self._shortlists and not favours_rare_tokens:
            self._open[sequence].shortlist = Shortlist.of(self.decoder.vocab_size).after(tokens)

    def extend(self, sequence: SequenceId, tokens: Tokens) -> None:
        held, tokens = self._open[sequence], readable(tokens, self.decoder.vocab_size)
        held.processor.extend(tokens)
        held.guesses = held.guesses and held.guesses.after(tokens)
        held.shortlist = held.shortlist and held.shortlist.after(tokens)
        if held.pending or held.unstored + len(tokens) > MAX_LOOKAHEAD + 1:  # more than a round's: it has fallen behind
            held.pending += tokens
        else:
            held.context.commit(tokens)

    def grow(self, request: DraftRequest, stopped: Callable[[], bool]) -> DraftResult:
        prefilled = self._prefill([self._open[sequence] for sequence in request.frontiers])
        frontiers = {
            sequence: reachable(frontier, self._context_left(held), self.decoder.vocab_size)
            for sequence, frontier in request.frontiers.items()
            if (held := self._open[sequence]) in prefilled and not held.pending and self._has_mask(held)
        }
        room = self._free - sum(held.unstored for held in prefilled)
        request = affordable(replace(request, frontiers=frontiers), room)
        roots = {name: self._open[name].query((), 1) for name, each in request.frontiers.items() if each.nodes}
        result = self._grow(roots, request, stopped, spare_room(request, room)) if roots else DraftResult()
        self._sample([held.query((), count=0) for held in prefilled if held.unstored])
        for held in prefilled:
            held.context.commit(())  # which offers what has just been stored to other sequences
        return result

    @property
    def _free(self) -> int:
        return self.usage().free

    def _context_left(self, held: _Sequence) -> int:
        return self.decoder.max_context - len(held.context.tokens) - len(held.pending)

    def _prefill(self, sequences: list[_Sequence]) -> list[_Sequence]:
        """Take a chunk, and return the sequences whose new tokens have room. Every tree gives way to those."""
        sequences = [held for held in sequences if self._context_left(held) >= 0]
        self._prefill_chunk_of(sequences, self._prefill_chunk)
        if sum(held.unstored for held in sequences) > self._free:
            for held in self._open.values():
                held.context.prune()
        fitting, room = [], self._free
        for held in sequences:
            if held.unstored <= room:
                fitting.append(held)
                room -= held.unstored
        return fitting

    def _grow(
        self, roots: Mapping[SequenceId, SampleQuery], request: DraftRequest, stopped: Callable[[], bool], spare: int
    ) -> DraftResult:
        """Forced tokens are stored along with the node after them, in the `spare` tokens of KV."""
        needs_host = any(root.processor.matters_within(MAX_DEPTH) or root.sampling.rejects for root in roots.values())
        guesses = {name: own for name in roots if (own := self._open[name].guesses)}
        if self._device and not needs_host:
            return self._device.grow(roots, request, stopped, guesses)

        def step(nodes: Sequence[tuple[SequenceId, Tokens]]) -> list[Expansion | None]:
            picked = self._sample([self._open[sequence].query(path, 1) for sequence, path in nodes], ranks=True)
            expansions = [picks.expansion(0) for picks in picked]
            for root in roots.values():
                if matcher := root.processor.matcher:
                    matcher.set_patience(self._patience)
            return expansions

        def forced(sequence: SequenceId, path: Tokens) -> Tokens:
            nonlocal spare
            tokens = roots[sequence].processor.forced(path)[: max(0, spare)]
            spare -= len(tokens)
            return tokens

        return grow(request, step, stopped, guesses, forced)
