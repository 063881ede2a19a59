"""What an engine must do to serve as a target or as a draft. `conformance/` checks it.

The interface is as narrow as the tightest engine, TensorRT-LLM, needs it: no logits cross it, the target
never rolls back or skips a round, and a branch is no more than a request that shares a prefix.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple, Protocol

from triton_ssd.errors import GenerationError
from triton_ssd.sampling.acceptance import Draws
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import KvUsage, Outcome, Proposal, SequenceId, Stem, Tokens


@dataclass(frozen=True)
class Reading:
    """A round's result while the target still reads a sequence, or compiles its grammar. The proposal was ignored."""

    spare_kv: int = field(default=0, compare=False)  # tokens whose KV the next round will not store yet


Result = Outcome | Reading | GenerationError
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
    def verify(
        self, proposals: Mapping[SequenceId, Tokens], borrow: bool, draws: Mapping[SequenceId, Draws] = NO_DRAWS
    ) -> Mapping[SequenceId, Result]:
        """Run one round for every open sequence, and append each outcome's tokens to its sequence.

        An empty proposal yields one token. An error concerns its own sequence alone, which must then be closed.
        A long prompt is read a chunk in each round, so that the other sequences keep moving.
        With `borrow`, the engine may use the other model's cores. Only an engine with the rejection rule gets `draws`.
        """


class Advice(NamedTuple):
    """What the draft may do at its next step. An engine that cannot act between steps may ignore it."""

    wanted: Container[int]  # the stems that are still worth finishing, by index
    borrow: bool


class DraftEngine(Engine, Protocol):
    def extend(self, sequence: SequenceId, tokens: Tokens) -> None:
        """Append tokens that the target has settled."""

    def draft(self, stems: Sequence[Stem], advice: Callable[[], Advice]) -> Sequence[Proposal]:
        """Continue every stem, leaving the sequences as they are.

        Where it cannot go on, for lack of context or KV, a proposal ends early. It is empty while the draft is still
        reading the sequence, a chunk in each call, or compiling its grammar.
        """
