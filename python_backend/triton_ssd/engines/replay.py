"""Engines that hold no model: they replay what a real pair did, and take as long as they are told to.

Under shared noise the text does not depend on what was drafted, and only a stem on that text can win. So the
draft's rollout from each position of the text is all that any mode, lookahead or load can ever put to the target.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from triton_ssd.engines.interface import NO_DRAWS, Advice, Result
from triton_ssd.errors import GenerationError
from triton_ssd.sampling.acceptance import Draws, accept
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import Candidates, KvUsage, Outcome, Proposal, SequenceId, Stem, Tokens

STEP_BRANCHES = 24  # A draft step of more branches than this takes longer in proportion.


@dataclass(frozen=True)
class Costs:
    """In seconds."""

    verification: float
    draft_step: float

    def __str__(self) -> str:
        return f"{self.verification * 1000:g} ms a verification, {self.draft_step * 1000:g} ms a draft step"


@dataclass(frozen=True)
class Take:
    """What the real pair did for one prompt.

    rollouts[n] is the draft's after text[:n], with each step's candidates sorted, likeliest first. Where the draft
    agrees with the text it has just that step, since it would go on as rollouts[n + 1] does.
    """

    prompt: Tokens
    sampling: Sampling
    text: Tokens
    rollouts: tuple[Proposal, ...] = ()

    def steps(self, start: int) -> Iterator[tuple[int, Candidates]]:
        """The draft's picks after text[:start]. Those past the recording repeat its last, and are never reached."""
        step = None
        for position in range(min(start, len(self.rollouts) - 1), len(self.rollouts)):
            rollout = self.rollouts[position]
            if not rollout.tokens:  # The real draft could not go on here.
                return
            for step in zip(rollout.tokens, rollout.candidates, strict=True):
                yield step
            if rollout.tokens[0] != self.text[position]:
                break
        while step:
            yield step


@dataclass(frozen=True)
class Simulation:
    takes: tuple[Take, ...]
    costs: Costs


@dataclass
class _Open:
    take: Take
    length: int

    @property
    def position(self) -> int:
        """In the take's text."""
        return self.length - len(self.take.prompt)


class _ReplayEngine:
    def __init__(self, simulation: Simulation, kv_tokens: int) -> None:
        self.pass_seconds = 0.0
        self._costs, self._kv_tokens = simulation.costs, kv_tokens
        self._takes = {(take.prompt, _deciding(take.sampling)): take for take in simulation.takes}
        self._open: dict[SequenceId, _Open] = {}

    def usage(self) -> KvUsage:
        return KvUsage(self._kv_tokens, sum(held.length for held in self._open.values()))

    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        prompt = tokens[: sampling.shaping.prompt_length]
        if take := self._takes.get((prompt, _deciding(sampling))):
            self._open[sequence] = _Open(take, len(tokens))

    def close(self, sequence: SequenceId) -> None:
        self._open.pop(sequence, None)

    def shutdown(self) -> None:
        self._open.clear()


class ReplayTarget(_ReplayEngine):
    def verify(
        self, proposals: Mapping[SequenceId, Tokens], borrow: bool, draws: Mapping[SequenceId, Draws] = NO_DRAWS
    ) -> dict[SequenceId, Result]:
        start = time.perf_counter()
        results = {sequence: self._settle(sequence, proposal) for sequence, proposal in proposals.items()}
        _wait_until(start + self._costs.verification)
        self.pass_seconds += time.perf_counter() - start
        return results

    def _settle(self, sequence: SequenceId, proposal: Tokens) -> Result:
        if (held := self._open.get(sequence)) is None:
            return GenerationError("this server is a simulation, and has no recording of that prompt and sampling")
        upcoming = held.take.text[held.position : held.position + len(proposal) + 1]
        if (result := accept(proposal, dict(enumerate(upcoming)).get)) is None:
            return GenerationError(f"this server is a simulation, whose recording ends after {held.position} tokens")
        outcome = Outcome(*result)
        held.length += outcome.accepted + 1
        return outcome


class ReplayDraft(_ReplayEngine):
    def extend(self, sequence: SequenceId, tokens: Tokens) -> None:
        if held := self._open.get(sequence):
            held.length += len(tokens)

    def draft(self, stems: Sequence[Stem], advice: Callable[[], Advice]) -> list[Proposal]:
        start = due = time.perf_counter()
        rollouts = [self._roll_out(stem) for stem in stems]
        tokens: list[list[int]] = [[] for _ in stems]
        candidates: list[list[Candidates]] = [[] for _ in stems]
        active = list(range(len(stems)))
        while active:
            wanted = advice().wanted
            steps = {index: step for index in active if index in wanted and (step := next(rollouts[index], None))}
            for index, (token, ranked) in steps.items():
                tokens[index].append(token)
                if top_n := stems[index].top_n:
                    candidates[index].append(dict(islice(ranked.items(), top_n)) | {token: ranked[token]})
            if active := list(steps):
                # Counted from the call's start, so that neither this work nor oversleeping adds up.
                due += self._costs.draft_step * max(1.0, len(active) / STEP_BRANCHES)
                _wait_until(due)
        self.pass_seconds += time.perf_counter() - start
        return [Proposal(tuple(own), tuple(ranks)) for own, ranks in zip(tokens, candidates, strict=True)]

    def _roll_out(self, stem: Stem) -> Iterator[tuple[int, Candidates]]:
        """A stem that has left the text cannot win. It gets the rollout of the one as long that has not."""
        if (held := self._open.get(stem.sequence)) is None or not held.take.rollouts:
            return
        reach = 1.0
        for token, ranked in islice(held.take.steps(held.position + len(stem.tokens)), stem.steps):
            yield token, ranked
            reach *= next(iter(ranked.values()))
            if stem.top_n and reach < stem.confidence:
                return


def _deciding(sampling: Sampling) -> Sampling:
    """Without what leaves the text as it is."""
    return replace(sampling, cache_salt="", shaping=replace(sampling.shaping, end_tokens=(), prompt_length=0))


def _wait_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.perf_counter()))
