"""The draft, on a decoder in this process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from triton_ssd.engines.limits import affordable, reachable, readable, spare_room
from triton_ssd.engines.local.decoder import Decoder, Query
from triton_ssd.engines.local.engine import LocalEngine, LocalSequence
from triton_ssd.engines.local.sampler import SampleQuery
from triton_ssd.engines.local.shortlist import Shortlist
from triton_ssd.sampling.acceptance import Draws, Expansion
from triton_ssd.sampling.grammar import Grammars
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.growth import grow
from triton_ssd.speculation.guesses import Guesses
from triton_ssd.speculation.messages import DraftRequest, DraftResult, SequenceId
from triton_ssd.speculation.paths import MAX_DEPTH, MAX_LOOKAHEAD, Tokens


class _Sequence(LocalSequence):
    shortlist: Shortlist | None = None

    def __init__(self, decoder: Decoder[Any], grammars: Grammars | None, tokens: Tokens, sampling: Sampling) -> None:
        super().__init__(decoder, grammars, tokens, sampling)
        self.guesses = Guesses(sampling).after(tokens)

    def extend(self, tokens: Tokens) -> None:
        self.processor.extend(tokens)
        self.guesses = self.guesses.after(tokens)
        if self.shortlist:
            self.shortlist = self.shortlist.after(tokens)
        if self.pending or self.unstored + len(tokens) > MAX_LOOKAHEAD + 1:  # It is more than a round behind.
            self.pending += tokens
        else:
            self.context.commit(tokens)

    def query(self, suffix: Tokens, count: int, draws: Draws = ()) -> SampleQuery:
        spans = self.shortlist.after(suffix).spans if self.shortlist else None
        return SampleQuery(Query(self.context, suffix, count, spans), self.sampling, self.processor, draws)


class LocalDraft(LocalEngine[_Sequence]):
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
        if not self._grammars:  # A draft that ignores the grammar only makes worse proposals.
            sampling = replace(sampling, processors=replace(sampling.processors, grammar="", thought=None))
        tokens = readable(tokens, self.decoder.vocab_size)
        state = self._open[sequence] = _Sequence(self.decoder, self._grammars, tokens, sampling)
        processors = sampling.processors
        favours_rare_tokens = (
            sampling.temperature > 1 or processors.grammar or processors.allowed_tokens or processors.logit_bias
        )
        if self._shortlists and not favours_rare_tokens:
            state.shortlist = Shortlist.of(self.decoder.vocab_size).after(tokens)

    def extend(self, sequence: SequenceId, tokens: Tokens) -> None:
        self._open[sequence].extend(readable(tokens, self.decoder.vocab_size))

    def grow(self, request: DraftRequest, stopped: Callable[[], bool]) -> DraftResult:
        prefilled = self._prefill_within_room([self._open[sequence] for sequence in request.frontiers])
        frontiers = {}
        for sequence, frontier in request.frontiers.items():
            state = self._open[sequence]
            if state in prefilled and not state.pending and self._has_mask(state):
                frontiers[sequence] = reachable(frontier, self._context_left(state), self.decoder.vocab_size)
        room = self.usage().free - sum(state.unstored for state in prefilled)
        request = affordable(replace(request, frontiers=frontiers), room)
        roots = {name: self._open[name].query((), 1) for name, each in request.frontiers.items() if each.nodes}
        result = self._grow(roots, request, stopped, spare_room(request, room)) if roots else DraftResult()
        self._sample([state.query((), count=0) for state in prefilled if state.unstored])
        for state in prefilled:
            state.context.commit(())  # This offers what has just been stored to other sequences.
        return result

    def _context_left(self, state: _Sequence) -> int:
        return self.decoder.max_context - len(state.context.tokens) - len(state.pending)

    def _prefill_within_room(self, sequences: list[_Sequence]) -> list[_Sequence]:
        """Take a chunk, and return the sequences whose new tokens have room. Every tree gives way to those."""
        sequences = [state for state in sequences if self._context_left(state) >= 0]
        self._prefill(sequences)
        if sum(state.unstored for state in sequences) > self.usage().free:
            for state in self._open.values():
                state.context.prune()
        fitting, room = [], self.usage().free
        for state in sequences:
            if state.unstored <= room:
                fitting.append(state)
                room -= state.unstored
        return fitting

    def _grow(
        self, roots: Mapping[SequenceId, SampleQuery], request: DraftRequest, stopped: Callable[[], bool], spare: int
    ) -> DraftResult:
        """Forced tokens are stored along with the node after them, in the `spare` tokens of KV."""
        needs_host = any(root.processor.matters_within(MAX_DEPTH) or root.sampling.rejects for root in roots.values())
        guesses = {name: self._open[name].guesses for name in roots}
        if self._device and not needs_host:
            return self._device.grow(roots, request, stopped, guesses)

        def step(nodes: Sequence[tuple[SequenceId, Tokens]]) -> list[Expansion | None]:
            picked = self._sample(
                [self._open[sequence].query(path, 1) for sequence, path in nodes], wants_candidates=True
            )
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
