"""Target and draft on a decoder in this process: the part that the native and transformers engines share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from triton_ssd.engines.decoder import Context, Decoder, Query
from triton_ssd.engines.interface import NO_DRAWS, Advice, Reading, Result
from triton_ssd.engines.limits import check_sequence, readable, unusable, verifiable
from triton_ssd.engines.picker import Ask, HostPicker, Picker, Picks
from triton_ssd.errors import GenerationError
from triton_ssd.sampling.acceptance import Draws, accept
from triton_ssd.sampling.grammar import Grammars
from triton_ssd.sampling.history import History
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import MAX_LOOKAHEAD, KvUsage, Outcome, Proposal, SequenceId, Stem, Tokens


@dataclass(eq=False)
class _Open:
    context: Context
    sampling: Sampling
    history: History
    unread: Tokens  # settled tokens that the context gets a chunk at a time
    cached: int = 0

    def read(self, most: int) -> int:
        """Take what is cached, and then tokens until the next pass has that many to store. Says how many it has."""
        reused = self.context.reuse(self.unread[:-1])  # Logits are not cached, so the last token must run.
        most = max(0, most - self.unstored)  # The draft may have been told to drop its last pass.
        chunk, self.unread = self.unread[reused : reused + most], self.unread[reused + most :]
        self.context.commit(chunk)
        self.cached += reused
        return self.unstored

    def ask(self, suffix: Tokens, count: int) -> Ask:
        return Ask(Query(self.context, suffix, count), self.sampling, self.history)

    @property
    def unstored(self) -> int:
        return max(0, len(self.context.tokens) - self.context.stored)


class _LocalEngine:
    def __init__(
        self, decoder: Decoder[Any], prefill_chunk: int | None = None, grammars: Grammars | None = None
    ) -> None:
        self.decoder = decoder
        self._grammars = grammars
        self._host_picker = HostPicker(decoder)
        self._own_picker = decoder if isinstance(decoder, Picker) else self._host_picker
        self._prefill_chunk = prefill_chunk or decoder.max_context
        self._open: dict[SequenceId, _Open] = {}
        self._shortest_first = cycle((False, True))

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
        history = History(sampling.shaping, self.decoder.vocab_size, self._grammars)
        history.extend(tokens)
        self._open[sequence] = _Open(self.decoder.open((), sampling.cache_salt), sampling, history, tokens)

    def _read(self, sequences: Iterable[_Open], budget: int) -> None:
        """The oldest and the shortest go first in turn, so a long prompt neither starves nor blocks the others."""
        readers = [sequence for sequence in sequences if sequence.unread]
        if len(readers) > 1 and next(self._shortest_first):
            readers.sort(key=lambda sequence: len(sequence.unread))
        for sequence in readers:
            budget -= sequence.read(budget)

    def _picker(self, asks: Iterable[Ask]) -> Picker:
        """Only the host knows the rejection rule, and one pass serves all the asks."""
        return self._host_picker if any(ask.sampling.rejects for ask in asks) else self._own_picker


class LocalTarget(_LocalEngine):
    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        check_sequence(tokens, max_length, self.decoder.vocab_size, self.decoder.max_context)
        self._start(sequence, tokens, sampling)

    def verify(
        self, proposals: Mapping[SequenceId, Tokens], borrow: bool, draws: Mapping[SequenceId, Draws] = NO_DRAWS
    ) -> dict[SequenceId, Result]:
        self._read((self._open[sequence] for sequence in proposals), self._prefill_chunk)
        asks = {each: ask for each in proposals if (ask := self._ask(each, proposals[each], draws.get(each, ())))}
        picked = self._picker(asks.values()).pick([*asks.values()], borrow) if asks else []
        results: dict[SequenceId, Result] = {each: self._reading(self._open[each]) for each in proposals}
        for (sequence, ask), picks in zip(asks.items(), picked, strict=True):
            if ask.query.count:
                results[sequence] = self._settle(sequence, ask.query.suffix, picks)
        return results

    def _reading(self, held: _Open) -> Reading:
        """A round stores a chunk, after taking over what a sequence with the same prefix stored in the last two."""
        return Reading(max(0, len(held.unread) - 4 * (self._prefill_chunk + MAX_LOOKAHEAD)))

    def _ask(self, sequence: SequenceId, proposal: Tokens, draws: Draws) -> Ask | None:
        held = self._open[sequence]
        if held.unread:
            return held.ask((), count=0) if held.unstored else None
        if not held.history.ready:
            return None
        proposal = verifiable(proposal, self.decoder.vocab_size)
        return held.ask(proposal, count=len(proposal) + 1)._replace(draws=draws)

    def _settle(self, sequence: SequenceId, proposal: Tokens, picks: Picks) -> Result:
        held = self._open[sequence]
        if (result := accept(proposal, picks.token)) is None:
            return self._fail(sequence, proposal)
        tokens = Outcome(*result).tokens(proposal)
        logprobs = () if held.sampling.logprobs is None else tuple(map(picks.logprobs, range(len(tokens)), tokens))
        held.context.commit(tokens)
        held.history.extend(tokens)
        cached, held.cached = held.cached, 0
        return Outcome(*result, logprobs=logprobs, cached=cached)

    def _fail(self, sequence: SequenceId, proposal: Tokens) -> Result:
        held = self._open[sequence]
        tokens = tuple(held.context.tokens)
        if not proposal and (guide := held.history.guide) and guide.fault:
            return GenerationError(f"the grammar cannot go on at position {len(tokens)}: {guide.fault:.200}")
        if not proposal:
            return GenerationError(unusable(len(tokens)))
        # A masked weight of 0 times a NaN is a NaN, so a drafted token may be to blame. Try again without it.
        self.close(sequence)
        self._start(sequence, tokens, held.sampling)
        return Reading()


class LocalDraft(_LocalEngine):
    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        if not self._grammars:  # Its guesses only get worse.
            sampling = replace(sampling, shaping=replace(sampling.shaping, grammar=""))
        self._start(sequence, readable(tokens, self.decoder.vocab_size), sampling)

    def extend(self, sequence: SequenceId, tokens: Tokens) -> None:
        held, tokens = self._open[sequence], readable(tokens, self.decoder.vocab_size)
        held.history.extend(tokens)
        if held.unread or len(tokens) > MAX_LOOKAHEAD + 1:  # more than a round's: it has fallen behind
            held.unread += tokens
        else:
            held.context.commit(tokens)

    def draft(self, stems: Sequence[Stem], advice: Callable[[], Advice]) -> list[Proposal]:
        named = dict.fromkeys(self._open[stem.sequence] for stem in stems)
        fitting = [held for held in named if len(held.context.tokens) + len(held.unread) <= self.decoder.max_context]
        self._read(fitting, self._prefill_chunk)
        asks = self._asks(stems, set(fitting))

        def advise() -> Advice:
            wanted, borrow = advice()
            return Advice({place for place, index in enumerate(asks) if index in wanted}, borrow)

        proposals = dict(zip(asks, self._picker(asks.values()).roll_out([*asks.values()], advise), strict=True))
        for held in fitting:
            held.context.commit(())  # which offers what has just been stored to other sequences
        return [proposals.get(index, Proposal()) for index in range(len(stems))]

    def _asks(self, stems: Sequence[Stem], fitting: set[_Open]) -> dict[int, Ask]:
        """By stem. The likeliest come first, so they are the ones that get the last free KV."""
        usage, asks, counted = self.usage(), {}, set()
        room = usage.total - usage.in_use
        for index, stem in enumerate(stems):
            held = self._open[stem.sequence]
            if held in fitting and (ask := self._ask(held, stem)):
                needed = len(ask.query.suffix) + ask.steps + (0 if held in counted else held.unstored)
                if needed <= room:
                    asks[index], room = ask, room - needed
                    counted.add(held)
        return asks

    def _ask(self, held: _Open, stem: Stem) -> Ask | None:
        if held.unread:
            return held.ask((), count=0) if held.unstored else None
        if not held.history.ready:
            return None
        steps = min(stem.steps, self.decoder.max_context + 1 - len(held.context.tokens) - len(stem.tokens))
        ask = held.ask(readable(stem.tokens, self.decoder.vocab_size), count=1)
        return ask._replace(steps=steps, top_n=stem.top_n, confidence=stem.confidence) if steps > 0 else None
