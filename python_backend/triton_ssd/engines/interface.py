"""What an engine must do to serve as a target or as a draft. `conformance/` checks it.

The interface is as narrow as the tightest engine, TensorRT-LLM, needs it: no logits cross it, the target
never rolls back or skips a round, and a node is no more than a path after a shared prefix.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Protocol

from triton_ssd.errors import GenerationError
from triton_ssd.sampling.acceptance import Draws
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import DraftRequest, DraftResult, KvUsage, Outcome, SequenceId
from triton_ssd.speculation.paths import Proposal, Tokens


@dataclass(frozen=True)
class Prefilling:
    """A round's result during a sequence's prefill, or while its next mask is computed. The proposal was ignored."""

    spare_kv: int = field(default=0, compare=False)  # tokens whose KV the next round will not store yet


Result = Outcome | Prefilling | GenerationError
NO_DRAWS: Mapping[SequenceId, Draws] = MappingProxyType({})


class Engine(Protocol):
    @property
    def pass_seconds(self) -> float:
        """The time spent in the model itself, in total."""

    def usage(self) -> KvUsage: ...

    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        """Start a sequence that will not grow past `max_length`, or raise GenerationError."""

    def close(self, sequence: SequenceId) -> None:
        """Free an open sequence. To pause one, close it and open it again later."""

    def shutdown(self) -> None:
        """Release whatever would outlive the process."""


class TargetEngine(Engine, Protocol):
    @property
    def verifies_trees(self) -> bool:
        """If this is false, every proposal that the engine gets is a chain."""

    def check(self) -> None:
        """Raise StartupError, with the cause, if a process of its own has failed. Any thread may ask, at any time."""

    def verify(
        self, proposals: Mapping[SequenceId, Proposal], draws: Mapping[SequenceId, Draws] = NO_DRAWS
    ) -> Mapping[SequenceId, Result]:
        """Run one round for every open sequence, and append each outcome's tokens to its sequence.

        An empty proposal yields one token. An error concerns its own sequence alone, which must then be closed.
        A long prompt is prefilled a chunk in each round, so that the other sequences keep moving.
        Only an engine with the rejection rule gets `draws`. An outcome tells what a grammar forces next.
        """


class DraftEngine(Engine, Protocol):
    def extend(self, sequence: SequenceId, tokens: Tokens) -> None:
        """Append tokens that the target has picked."""

    def grow(self, request: DraftRequest, stopped: Callable[[], bool]) -> DraftResult:
        """Expand the best nodes of the frontiers, and then their children, leaving the sequences as they are.

        It keeps within the budget, and does less where it lacks context or KV. A tree does not grow during its
        sequence's prefill, which takes a chunk in each call, or while its next mask is computed. Once `stopped` is
        true, the target is waiting, so it returns after the current step.
        """
