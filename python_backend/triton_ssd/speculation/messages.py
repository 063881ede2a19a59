"""The words of the algorithm, and the calls that carry them to the draft and the target.

Each sequence has a tree of tokens that may follow it. A *node* is named by its *path*, the tokens from the root to
it, and its *score* is the chance that the text passes through it. A node is *expanded* once the draft has run on it.
It counts as that too where a grammar has *forced* its one child, whose chance is then 1.
A *round* verifies a *proposal*, which is the best nodes, and ends in an *outcome*.

One call carries all sequences, and only token ids and short top-N lists are in it, never a row of logits.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from typing import NamedTuple, Self

from triton_ssd.sampling.acceptance import Candidates, Draws, Expansion
from triton_ssd.sampling.settings import Sampling

MAX_LOOKAHEAD = 32
MAX_DEPTH = 2 * (MAX_LOOKAHEAD + 1)  # of a tree: this round's tokens, and the next's
MAX_BRANCHES = 256

SequenceId = str
Tokens = tuple[int, ...]
Expansions = dict[Tokens, Expansion]  # by path
Proposal = tuple[Tokens, ...]  # the path to each leaf, in order. A chain has one.


class Node(NamedTuple):
    score: float
    path: Tokens


def shared_length(first: Tokens, second: Tokens) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))


def leaves(paths: Iterable[Tokens]) -> Proposal:
    """In sorted order, a path comes right before those that go on from it."""
    return tuple(path for path, after in pairwise([*sorted(paths), ()]) if after[: len(path)] != path)


def count_nodes(proposal: Proposal) -> int:
    return len({path[: depth + 1] for path in proposal for depth in range(len(path))})


def chain(proposal: Proposal) -> Tokens:
    """What a target verifies that cannot verify trees."""
    return proposal[0] if proposal else ()


def forced_path(start: Tokens, tokens: Tokens) -> Expansions:
    """The expansions by which the tokens must follow the node at `start`."""
    return {start + tokens[:depth]: Expansion({token: 1.0}, forced=True) for depth, token in enumerate(tokens)}


class Scoring(NamedTuple):
    """The chance of a child is linear in the draft's probability for it, by its rank among its siblings."""

    offsets: tuple[float, ...]
    slopes: tuple[float, ...]

    def chances(self, candidates: Candidates) -> dict[int, float]:
        ranked = zip(candidates.items(), self.offsets, self.slopes, strict=False)
        return {token: offset + slope * probability for (token, probability), offset, slope in ranked}


class Bounds(NamedTuple):
    """Which nodes count."""

    depth: int
    least_score: float = 0.0
    end_tokens: frozenset[int] = frozenset()  # The target picks one as its bonus token, and nothing follows it.
    chain: bool = False  # only the likeliest child of each

    def children(self, score: float, path: Tokens, chances: dict[int, float]) -> list[tuple[float, Tokens]]:
        """Of the node with this score and path. Their scores are negated, for a heap."""
        depth, least_score, end_tokens, chain = self
        if len(path) >= depth or not chances:
            return []
        return [
            (-own, (*path, token))
            for token in ([max(chances, key=chances.__getitem__)] if chain else chances)
            if (own := score * chances[token]) > least_score and token not in end_tokens
        ]


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The target's own log-probabilities at one position, before any sampling setting."""

    picked: float
    top: tuple[tuple[int, float], ...] = ()  # (token, log-probability), the likeliest first

    @classmethod
    def of_row(cls, row: Sequence[float]) -> Self:
        """A row has `picked`, and then each of the likeliest tokens followed by its log-probability."""
        return cls(row[0], tuple(zip(map(int, row[1::2]), row[2::2], strict=True)))


@dataclass(frozen=True, slots=True)
class PromptLogprobs:
    """Logprobs for many positions. They travel packed, since as objects they would hold up each process on the way."""

    top: int  # how many of the likeliest tokens each position has
    rows: bytes = b""  # of float32, as `Logprobs.of_row` reads them

    def __len__(self) -> int:
        return len(self._numbers) // self._width

    def __iter__(self) -> Iterator[Logprobs]:
        numbers, width = self._numbers, self._width
        return (Logprobs.of_row(numbers[start : start + width]) for start in range(0, len(numbers), width))

    def likeliest_tokens(self) -> set[int]:
        """Of all positions."""
        return {int(token) for column in range(1, self._width, 2) for token in self._numbers[column :: self._width]}

    @property
    def _width(self) -> int:
        return 1 + 2 * self.top

    @property
    def _numbers(self) -> "memoryview[float]":
        return memoryview(self.rows).cast("f")


@dataclass(frozen=True, slots=True)
class Outcome:
    tokens: Tokens  # the path that the target accepted, and then the *bonus* token that it picked itself
    logprobs: tuple[Logprobs, ...] = field(default=(), compare=False)  # for each token, if the request asks
    cached: int = field(default=0, compare=False)  # in the first outcome after an open: tokens whose KV was reused
    # In that outcome too, if the request asks: for each of the prompt's tokens but the first.
    prompt_logprobs: PromptLogprobs | None = field(default=None, compare=False)
    forced: Tokens = field(default=(), compare=False)  # what must come next, as far as the target knew it in time

    @property
    def accepted(self) -> int:
        return len(self.tokens) - 1

    @property
    def bonus(self) -> int:
        return self.tokens[-1]


@dataclass(frozen=True, slots=True)
class Update:
    """Brings a callee's copy of a sequence up to date. The orchestrator's token list is the only truth."""

    sequence: SequenceId
    round: int
    length: int
    tail: Tokens  # the tokens that the callee has not seen
    sampling: Sampling | None  # needed only by an update that opens
    max_length: int

    @property
    def opens(self) -> bool:
        return len(self.tail) == self.length


@dataclass(frozen=True, slots=True)
class VerifyCall:
    """Every open sequence is in every call: the target closes those that are left out."""

    updates: tuple[Update, ...] = ()
    proposals: tuple[Proposal, ...] = ()  # one for each update
    draft_idle: bool = False
    draws: dict[SequenceId, Draws] = field(default_factory=dict)  # under the rejection rule


@dataclass(frozen=True, slots=True)
class Verdict:
    """If it says nothing at all, the target has lost the sequence and asks for a recompute."""

    sequence: SequenceId
    round: int
    outcome: Outcome | None = None
    error: str = ""
    prefilling: bool = False  # The target is still in the sequence's prefill, and ignored the proposal.
    spare_kv: int = 0  # in a prefill: tokens whose KV the next round will not store yet
    invalid: bool = False  # The error is the request's own fault.


def sequence_places(reach: int, lookahead: int) -> int:
    """The most recent values that a sequence holds: those within reach, the last round's, and a new chain's."""
    return reach + 1 + 2 * (lookahead + 1)


@dataclass(frozen=True, slots=True)
class KvUsage:
    """In tokens. What is neither in use nor reusable is free."""

    total: int = 0  # The open sequences and their proposals must fit in this.
    in_use: int = 0
    reusable: int = 0  # of closed sequences, kept for requests with the same prefix
    page_tokens: int = field(default=0, compare=False)  # Stored prefixes are shared in pages of this size. 0: never.
    # Sliding and recurrent layers keep values only for a sequence's last tokens and its nodes, in a store of their own.
    recent_total: int = 0  # 0 if the model has no such layers
    recent_in_use: int = 0
    reach: int = 0  # how many tokens before its own a row reads there
    sequences: int = 0  # the most that may be open, since each has a recurrent state. 0: any number.
    reserve: int = 0  # Each store is this much larger than its total, for the chunk of prompts in a pass.

    @property
    def free(self) -> int:
        """How many new tokens and nodes a pass can store, if it evicts all that is reusable."""
        free = self.total - self.in_use
        if self.recent_total:
            free = min(free, self.recent_total - self.recent_in_use)
        return free + self.reserve


@dataclass(frozen=True, slots=True)
class VerifyReply:
    verdicts: tuple[Verdict, ...]
    kv: KvUsage = KvUsage()
    pass_seconds: float = field(default=0.0, compare=False)  # of this call, spent in the model itself
    verifies_trees: bool = False


@dataclass(frozen=True, slots=True)
class Frontier:
    """Where the draft may grow one tree. With no nodes, it only goes on with its prefill."""

    nodes: tuple[Node, ...]  # not yet expanded, the best first
    scoring: Scoring
    bounds: Bounds
    width: int = MAX_BRANCHES  # the most of its nodes in one step
    rank: int = 0  # Frontiers of a higher rank give way.
    fast_forward: bool = True  # whether the draft skips forced tokens


@dataclass(frozen=True, slots=True)
class Budget:
    """For one call to the draft, which all sequences share."""

    steps: int = 0
    width: int = MAX_BRANCHES  # the most nodes in one step
    floor: float = 0.0  # A node is worth what its score has above this,
    step_price: float = 0.0  # and a step after the first is taken only if its nodes are worth more than this.

    def worth(self, scores: Iterable[float]) -> float:
        return sum(score - self.floor for score in scores if score > self.floor)


@dataclass(frozen=True, slots=True)
class Growth:
    """What the draft is asked to do."""

    frontiers: dict[SequenceId, Frontier] = field(default_factory=dict)
    budget: Budget = Budget()


@dataclass(frozen=True, slots=True)
class Grown:
    expansions: dict[SequenceId, Expansions] = field(default_factory=dict)
    steps: int = 0


@dataclass(frozen=True, slots=True)
class DraftCall:
    number: int  # names this call in the stop flag
    live: tuple[SequenceId, ...]  # the draft closes every other sequence
    updates: tuple[Update, ...] = ()
    growth: Growth = field(default_factory=Growth)
    target_idle: bool = False


@dataclass(frozen=True, slots=True)
class DraftReply:
    grown: Grown = field(default_factory=Grown)
    lost: tuple[SequenceId, ...] = ()  # sequences that need a recompute
    kv: KvUsage = KvUsage()
    pass_seconds: float = field(default=0.0, compare=False)  # of this call, spent in the model itself
