"""The target reads its recorded text, and the draft the real draft's answers. Both sleep for their passes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from triton_ssd.engines.interface import NO_DRAWS, Result
from triton_ssd.engines.replay.answers import DraftAnswers, Row
from triton_ssd.engines.replay.clock import PausingClock
from triton_ssd.engines.replay.recording import Recording, Simulation
from triton_ssd.errors import GenerationError
from triton_ssd.sampling.acceptance import Draws, Expansion, accept
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.growth import grow
from triton_ssd.speculation.guesses import Guesses
from triton_ssd.speculation.messages import DraftRequest, DraftResult, KvUsage, Outcome, SequenceId
from triton_ssd.speculation.paths import Proposal, Tokens, count_nodes


@dataclass
class _Open:
    recording: Recording
    length: int
    to_prefill: int  # tokens that the next pass must store, beyond its nodes


class _ReplayEngine:
    def __init__(self, simulation: Simulation, kv_tokens: int, clock: PausingClock) -> None:
        self.pass_seconds = 0.0
        self._costs, self._kv_tokens, self._clock = simulation.costs, kv_tokens, clock
        self._recordings = {(each.prompt, _recording_key(each.sampling)): each for each in simulation.recordings}
        self._open: dict[SequenceId, _Open] = {}

    def usage(self) -> KvUsage:
        return KvUsage(self._kv_tokens, sum(held.length for held in self._open.values()))

    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        prompt = tokens[: sampling.processors.prompt_length]
        if recording := self._recordings.get((prompt, _recording_key(sampling))):
            self._open[sequence] = _Open(recording, len(tokens), len(tokens) - 1)

    def close(self, sequence: SequenceId) -> None:
        self._open.pop(sequence, None)

    def shutdown(self) -> None:
        self._open.clear()

    def _prefill(self, sequences: Iterable[SequenceId]) -> int:
        """Marks the sequences as prefilled, and returns how many rows that takes."""
        held = [self._open[sequence] for sequence in sequences if sequence in self._open]
        rows = sum(each.to_prefill for each in held)
        for each in held:
            each.to_prefill = 0
        return rows


class ReplayTarget(_ReplayEngine):
    verifies_trees = True

    def check(self) -> None:
        """It has no process of its own."""

    def verify(
        self, proposals: Mapping[SequenceId, Proposal], draws: Mapping[SequenceId, Draws] = NO_DRAWS
    ) -> dict[SequenceId, Result]:
        start = self._clock.now()
        rows = self._prefill(proposals) + sum(1 + count_nodes(proposal) for proposal in proposals.values())
        results = {sequence: self._commit(sequence, proposal) for sequence, proposal in proposals.items()}
        self._clock.wait_until(start + self._costs.verifying(rows))
        self.pass_seconds += self._clock.now() - start
        return results

    def _commit(self, sequence: SequenceId, proposal: Proposal) -> Result:
        if (held := self._open.get(sequence)) is None:
            return GenerationError("this server is a simulation, and has no recording of that prompt and sampling")
        position = held.length - len(held.recording.prompt)
        upcoming = held.recording.text[position:]
        tokens = accept(proposal, lambda path: upcoming[len(path)] if len(path) < len(upcoming) else None)
        if not tokens:
            return GenerationError(f"this server is a simulation, whose recording ends after {position} tokens")
        held.length += len(tokens)
        return Outcome(tokens)


class ReplayDraft(_ReplayEngine):
    def __init__(self, simulation: Simulation, kv_tokens: int, clock: PausingClock, answers: DraftAnswers) -> None:
        super().__init__(simulation, kv_tokens, clock)
        self._answers = answers
        self._guesses: dict[SequenceId, Guesses] = {}

    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        super().open(sequence, tokens, sampling, max_length)
        if held := self._open.get(sequence):
            self._answers.open(sequence, held.recording, tokens, max_length)
            self._guesses[sequence] = Guesses(sampling).after(tokens)

    def extend(self, sequence: SequenceId, tokens: Tokens) -> None:
        if held := self._open.get(sequence):
            held.length += len(tokens)
            self._answers.extend(sequence, tokens)
            self._guesses[sequence] = self._guesses[sequence].after(tokens)

    def close(self, sequence: SequenceId) -> None:
        if self._open.pop(sequence, None):
            self._answers.close(sequence)
            del self._guesses[sequence]

    def shutdown(self) -> None:
        super().shutdown()
        self._answers.shutdown()

    def grow(self, request: DraftRequest, stopped: Callable[[], bool]) -> DraftResult:
        """Each step is due at a time counted from the call's start.

        So oversleeping does not add up, and choosing the next rows takes no time of its own, as on a GPU.
        """
        frontiers = {sequence: each for sequence, each in request.frontiers.items() if sequence in self._open}
        start = self._clock.now()
        step_ends: list[float] = []

        def step(rows: Sequence[Row]) -> list[Expansion | None]:
            begin = step_ends[-1] if step_ends else start
            step_ends.append(begin + self._costs.drafting(len(rows) + self._prefill(frontiers)))
            expansions = self._expansions(rows, pause_from=step_ends[0])
            self._clock.wait_until(step_ends[-1])
            return expansions

        result = grow(replace(request, frontiers=frontiers), step, stopped, self._guesses)
        if prefilled := self._prefill(frontiers):
            self._clock.wait_until(start + self._costs.drafting(prefilled))
        self.pass_seconds += self._clock.now() - start
        return result

    def _expansions(self, rows: Sequence[Row], pause_from: float) -> list[Expansion | None]:
        """Whatever other processes do during a pause costs them no time, so it comes when they most likely sleep.

        That is after the call's first step, by when the last round's tokens have been streamed. A later step pauses at
        its start, since the target may have answered by its end.
        """
        expansions = self._answers.recall(rows)
        if None not in expansions:
            return expansions
        self._clock.wait_until(pause_from)
        with self._clock.paused():
            return self._answers.compute(rows)


def _recording_key(sampling: Sampling) -> Sampling:
    """Drops the settings that cannot change the text, so that the rest can identify a recording."""
    return replace(sampling, cache_salt="", processors=replace(sampling.processors, end_tokens=(), prompt_length=0))
