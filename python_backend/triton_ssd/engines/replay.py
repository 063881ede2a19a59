"""Engines that hold no model: they replay what a real pair did, and take as long as a GPU would.

Under shared noise the text does not depend on what was drafted, and only a node on that text can be accepted. So the
draft's candidates at each position of the text decide every outcome. A node off the text only competes for rows.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from triton_ssd.engines.interface import NO_DRAWS, Result
from triton_ssd.errors import GenerationError
from triton_ssd.sampling.acceptance import Candidates, Draws, Expansion, accept
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.growth import grow
from triton_ssd.speculation.messages import Grown, Growth, KvUsage, Outcome, Proposal, SequenceId, Tokens, count_nodes

# Rows and milliseconds on an H100, for the shapes of Llama-3.1-8B and Llama-3.2-1B, by `bench/passes.py`.
_VERIFICATION = (1, 8, 32, 512, 2**21), (6.56, 6.83, 7.15, 27.01, 27.01 * 2**12)
_STEP = (1, 64, 2**21), (1.48, 2.21, 0.0116 * 2**21)
_NEIGHBOURS = 8  # positions before and after a node off the text, from one of which it takes its probabilities


@dataclass(frozen=True)
class Costs:
    """In seconds. Other numbers of rows go by the curves of an H100."""

    verification: float  # of 8 rows
    draft_step: float  # of 24 rows

    def verifying(self, rows: int) -> float:
        return float(self.verification * np.interp(rows, *_VERIFICATION) / np.interp(8, *_VERIFICATION))

    def drafting(self, rows: int) -> float:
        return float(self.draft_step * np.interp(rows, *_STEP) / np.interp(24, *_STEP))

    def __str__(self) -> str:
        return f"{self.verification * 1000:g} ms a verification, {self.draft_step * 1000:g} ms a draft step"


@dataclass(frozen=True)
class Recording:
    """What the real pair did for one prompt."""

    prompt: Tokens
    sampling: Sampling
    text: Tokens
    candidates: tuple[Candidates, ...] = ()  # [n]: the draft's after text[:n], or none where it could not go on

    def expansion(self, position: int, path: Tokens) -> Expansion | None:
        """Of the node at that path after text[:position]."""
        end = position + len(path)
        if path != self.text[position:end] or end >= len(self.text):
            end += hash((end, path[-2:])) % (2 * _NEIGHBOURS + 1) - _NEIGHBOURS
        candidates = self.candidates[end % len(self.candidates)] if self.candidates else {}
        return Expansion(candidates) if candidates else None


@dataclass(frozen=True)
class Simulation:
    takes: tuple[Recording, ...]
    costs: Costs


@dataclass
class _Open:
    take: Recording
    length: int
    unread: int  # tokens that the next pass must store, beyond its nodes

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
        prompt = tokens[: sampling.processors.prompt_length]
        if take := self._takes.get((prompt, _deciding(sampling))):
            self._open[sequence] = _Open(take, len(tokens), len(tokens) - 1)

    def close(self, sequence: SequenceId) -> None:
        self._open.pop(sequence, None)

    def shutdown(self) -> None:
        self._open.clear()

    def clock(self) -> float:
        return time.perf_counter()

    def wait_until(self, moment: float) -> None:
        time.sleep(max(0.0, moment - self.clock()))

    def _read(self, sequences: Iterable[SequenceId]) -> int:
        held = [self._open[sequence] for sequence in sequences if sequence in self._open]
        rows = sum(each.unread for each in held)
        for each in held:
            each.unread = 0
        return rows


class ReplayTarget(_ReplayEngine):
    verifies_trees = True

    def verify(
        self, proposals: Mapping[SequenceId, Proposal], draws: Mapping[SequenceId, Draws] = NO_DRAWS
    ) -> dict[SequenceId, Result]:
        start = self.clock()
        rows = self._read(proposals) + sum(1 + count_nodes(proposal) for proposal in proposals.values())
        results = {sequence: self._commit(sequence, proposal) for sequence, proposal in proposals.items()}
        self.wait_until(start + self._costs.verifying(rows))
        self.pass_seconds += self.clock() - start
        return results

    def _commit(self, sequence: SequenceId, proposal: Proposal) -> Result:
        if (held := self._open.get(sequence)) is None:
            return GenerationError("this server is a simulation, and has no recording of that prompt and sampling")
        upcoming = held.take.text[held.position :]
        if not (tokens := accept(proposal, lambda path: upcoming[len(path)] if len(path) < len(upcoming) else None)):
            return GenerationError(f"this server is a simulation, whose recording ends after {held.position} tokens")
        held.length += len(tokens)
        return Outcome(tokens)


class ReplayDraft(_ReplayEngine):
    def extend(self, sequence: SequenceId, tokens: Tokens) -> None:
        if held := self._open.get(sequence):
            held.length += len(tokens)

    def grow(self, growth: Growth, stopped: Callable[[], bool]) -> Grown:
        start = due = self.clock()

        def take(rows: int) -> None:
            nonlocal due  # Counted from the call's start, so that neither this work nor oversleeping adds up.
            if rows:
                due += self._costs.drafting(rows)
                self.wait_until(due)

        def step(nodes: Sequence[tuple[SequenceId, Tokens]]) -> list[Expansion | None]:
            held = [(self._open.get(sequence), path) for sequence, path in nodes]
            expansions = [each.take.expansion(each.position, path) if each else None for each, path in held]
            take(len(nodes) + self._read(growth.frontiers))
            return expansions

        grown = grow(growth, step, stopped)
        take(self._read(growth.frontiers))
        self.pass_seconds += self.clock() - start
        return grown


def _deciding(sampling: Sampling) -> Sampling:
    """Without what leaves the text as it is."""
    return replace(sampling, cache_salt="", processors=replace(sampling.processors, end_tokens=(), prompt_length=0))
