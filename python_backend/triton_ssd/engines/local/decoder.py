"""A model that runs in this process. `target.py` and `draft.py` make an engine out of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from triton_ssd.sampling.sampler import Logits
from triton_ssd.speculation.messages import KvUsage
from triton_ssd.speculation.paths import Tokens

SPAN = 32  # A shortlist has whole spans of so many adjacent ids, since a matrix product computes those together.
UNLISTED = -1e4  # the logit of a token that is not on a shortlist
# A chat template may write the start of an answer in one way to ask for it, and in another once it is history. So a
# decoder that resumes only from snapshots takes one this many tokens before a prompt's end.
RERENDERED_TOKENS = 8


class Context(Protocol):
    """A sequence's committed tokens, with whatever KV the decoder keeps for them and their continuations."""

    tokens: list[int]
    stored: int  # The tokens after this many have no KV yet.

    def commit(self, tokens: Tokens) -> None:
        """Append tokens. KV of continuations that disagree with them is no longer needed."""

    def reuse(self, upcoming: Tokens) -> int:
        """Append as many of these tokens as the decoder has KV for from other sequences, and say how many.

        The first call offers the whole prompt but for its last token. A later one may offer only a part of the rest.
        """

    def prune(self) -> None:
        """Free the KV of all continuations."""

    def close(self) -> None: ...


ContextT = TypeVar("ContextT", bound=Context)


@dataclass(frozen=True, slots=True)
class Query(Generic[ContextT]):
    """Asks for the logits after each of the last `count` tokens of context.tokens + suffix. 0 only stores KV."""

    context: ContextT
    suffix: Tokens
    count: int = 1
    shortlist: NDArray[np.bool_] | None = None  # [span of the vocabulary]: the decoder may leave out the others

    @property
    def length(self) -> int:
        return len(self.context.tokens) + len(self.suffix)

    def tokens_from(self, start: int) -> list[int]:
        return [*self.context.tokens[start:], *self.suffix[max(0, start - len(self.context.tokens)) :]]


class Decoder(Protocol[ContextT]):
    vocab_size: int
    max_context: int
    runs_trees: bool  # Queries that share a prefix share its rows, so a tree costs a row for each node.
    pass_seconds: float  # the total time spent in the model itself

    def open(self, tokens: Tokens, salt: str = "") -> ContextT:
        """Only contexts with the same salt may share KV."""

    def usage(self) -> KvUsage: ...

    def logits(self, queries: Sequence[Query[ContextT]]) -> list[Logits]:
        """[count, vocabulary] for each query. After an exception, the queries' contexts must be closed."""
