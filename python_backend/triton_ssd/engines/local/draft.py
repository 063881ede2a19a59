"""The draft, on a decoder in this process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from triton_ssd.engines.limits import affordable, reachable, readable, spare_room
from triton_ssd.engines.local.decoder import Decoder
from triton_ssd.engines.local.engine import LocalEngine, LocalSequence
from triton_ssd.engines.local.sampler import SampleQuery
from triton_ssd.engines.local.shortlist import Shortlist
from triton_ssd.sampling.acceptance import Expansion
from triton_ssd.sampling.grammar import Grammars
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.growth import grow
from triton_ssd.speculation.guesses import Guesses
from triton_ssd.speculation.messages import DraftRequest, DraftResult, SequenceId
from triton_ssd.speculation.paths import MAX_DEPTH, MAX_LOOKAHEAD, Tokens


class LocalDraft(LocalEngine):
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

    def _context_left(self, held: LocalSequence) -> int:
        return self.decoder.max_context - len(held.context.tokens) - len(held.pending)

    def _prefill(self, sequences: list[LocalSequence]) -> list[LocalSequence]:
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
