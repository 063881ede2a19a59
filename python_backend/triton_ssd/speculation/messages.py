"""The calls to the draft and the target, and their replies.

One call carries all sequences, and only token ids and short top-N lists are in it, never a row of logits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from triton_ssd.sampling.acceptance import Draws
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.lookup.source import Lookup
from triton_ssd.speculation.paths import MAX_BRANCHES, Bounds, Expansions, Node, Proposal, Tokens
from triton_ssd.speculation.sources import Calibration

SequenceId = str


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
        return {int(token) for column in range(1, self._width, 2) for token in self._numbers[column :: self._width]}

    @property
    def _width(self) -> int:
        return 1 + 2 * self.top

    @property
    def _numbers(self) -> "memoryview[float]":
        return memoryview(self.rows).cast("f")


@dataclass(frozen=True, slots=True)
class Outcome:
    tokens: Tokens  # the path that the target accepted, and then its bonus token
    logprobs: tuple[Logprobs, ...] = field(default=(), compare=False)  # for each token, if the request asks
    cached: int = field(default=0, compare=False)  # in the first outcome after an open: tokens whose KV was reused
    # The first outcome also has these, if the request asks: one for each of the prompt's tokens but the first.
    prompt_logprobs: PromptLogprobs | None = field(default=None, compare=False)
    # The forced tokens after the bonus, if they are known in time. The orchestrator follows no grammar itself, since
    # that would compile each a third time, and put work of unbounded length into the round.
    forced: Tokens = field(default=(), compare=False)

    @property
    def accepted(self) -> int:
        return len(self.tokens) - 1

    @property
    def bonus(self) -> int:
        return self.tokens[-1]


@dataclass(frozen=True, slots=True)
class Update:
    """Brings a model's copy of a sequence up to date. One that disagrees on the length asks for a recompute."""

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
    """The target's reply for one sequence. With no outcome, error or prefill, it has lost it and needs a recompute."""

    sequence: SequenceId
    round: int
    outcome: Outcome | None = None
    error: str = ""
    prefilling: bool = False  # The target is still in the sequence's prefill, and ignored the proposal.
    spare_kv: int = 0  # in a prefill: the tokens that will still have no KV after the next round
    invalid: bool = False  # The error is the request's own fault.


def sequence_places(lookback: int, lookahead: int) -> int:
    """The most places that a sequence takes in the recent store: for its window, the last round, and a new chain."""
    return lookback + 1 + 2 * (lookahead + 1)


@dataclass(frozen=True, slots=True)
class KvUsage:
    """The state of a model's KV store, in tokens. What is neither in use nor reusable is free."""

    total: int = 0  # The open sequences and their proposals must fit in this.
    in_use: int = 0
    reusable: int = 0  # of closed sequences, kept for requests with the same prefix
    page_tokens: int = field(default=0, compare=False)  # Stored prefixes are shared in pages of this size. 0: never.
    # Sliding and recurrent layers keep values only for a sequence's last tokens and its nodes. Each of those takes a
    # *place* in a second, *recent* store.
    recent_total: int = 0  # 0 if the model has no such layers
    recent_in_use: int = 0
    lookback: int = 0  # how many tokens before its own a row reads there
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

    nodes: tuple[Node, ...]  # unexpanded nodes, the best first. The draft finds those below them by itself.
    bounds: Bounds
    calibration: Calibration = field(default_factory=Calibration)  # This and the next two are as in the `Tree`.
    by_rank: tuple[float, ...] = ()
    lookup: Lookup | None = None
    guesses: bool = False  # whether the draft uses its own table of guesses
    width: int = MAX_BRANCHES  # the most rows of this tree in a step
    least_steps: int = 0  # the steps in which its best node gets a row at any price
    age: int = 0  # An older frontier gets only the rows that the younger ones leave.
    fast_forward: bool = True  # whether the draft skips forced tokens


@dataclass(frozen=True, slots=True)
class Budget:
    """The limits and the prices of one call to the draft, which all sequences share. `selection.py` derives them."""

    steps: int = 0
    width: int = MAX_BRANCHES  # the most rows in a step
    floor: float = 0.0  # A node gets a row only if its score is above this.
    step_price: float = 0.0  # A step after the first is taken only if its `gain` is above this.


@dataclass(frozen=True, slots=True)
class DraftRequest:
    frontiers: dict[SequenceId, Frontier] = field(default_factory=dict)
    budget: Budget = Budget()


@dataclass(frozen=True, slots=True)
class DraftResult:
    expansions: dict[SequenceId, Expansions] = field(default_factory=dict)
    steps: int = 0


@dataclass(frozen=True, slots=True)
class DraftCall:
    number: int  # names this call in the stop flag
    live: tuple[SequenceId, ...]  # the draft closes every other sequence
    updates: tuple[Update, ...] = ()
    request: DraftRequest = field(default_factory=DraftRequest)
    target_idle: bool = False


@dataclass(frozen=True, slots=True)
class DraftReply:
    result: DraftResult = field(default_factory=DraftResult)
    lost: tuple[SequenceId, ...] = ()  # sequences that need a recompute
    kv: KvUsage = KvUsage()
    pass_seconds: float = field(default=0.0, compare=False)  # of this call, spent in the model itself
