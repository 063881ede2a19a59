"""What a user may set about speculation. `limits.py` turns the controls into bounds."""

from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Self

from triton_ssd.ranges import UNIT, Range
from triton_ssd.sampling.acceptance import CHILDREN
from triton_ssd.speculation.lookup.ngrams import LONGEST_MATCH
from triton_ssd.speculation.paths import MAX_BRANCHES, MAX_LOOKAHEAD

DEFAULT_LOOKAHEAD = 16  # Without a lookahead, KV is reserved for this depth. A deeper proposal uses what is free.
DEFAULT_CAPACITY = 64

LOOKAHEAD_RANGE = Range(1, MAX_LOOKAHEAD)
BRANCHES_RANGE = Range(1, MAX_BRANCHES)
LONG_MATCH_RANGE = Range(0, LONGEST_MATCH)


class Mode(StrEnum):
    """When the draft grows the tree."""

    AUTO = "auto"  # whichever of the others is expected to be fastest
    AR = "ar"  # never
    SD = "sd"  # while the target waits
    SSD = "ssd"  # while the target verifies, too


class ProposalShape(StrEnum):
    TREE = "tree"  # wherever the target can verify one
    CHAIN = "chain"  # the likeliest path alone


class Fallback(StrEnum):
    """What `ssd` does after a miss."""

    REDRAFT = "redraft"
    SHORT = "short"
    NGRAM = "ngram"
    AR = "ar"
    AUTO = "auto"


# After a miss in `ssd`, the target waits for this share of the lookahead, in draft steps. `auto` sets no bound.
WAITS = {Fallback.REDRAFT: 1.0, Fallback.SHORT: 0.5, Fallback.NGRAM: 0.0, Fallback.AR: 0.0}


class Spread(StrEnum):
    """The fan-out rule, which scores the draft's candidates. The paper's two use only a candidate's rank."""

    BEST_FIRST = "best-first"
    GEOMETRIC = "geometric"
    UNIFORM = "uniform"

    def by_rank(self, acceptance: float) -> tuple[float, ...]:
        """The probability of each candidate by its rank, or nothing if the draft's own probabilities are used."""
        return BY_RANK[self](acceptance) if self in BY_RANK else ()


def _geometric(acceptance: float) -> tuple[float, ...]:
    """F alternatives miss 1 / (F + 1) of the rejections. Taking the best nodes then gives the paper's Theorem 12."""
    return acceptance, *((1 - acceptance) / (rank * (rank + 1)) for rank in range(1, CHILDREN))


def _uniform(acceptance: float) -> tuple[float, ...]:
    """Depth hardly lowers a score, so every position gets as many alternatives."""
    return 0.999, *_geometric(acceptance)[1:]


BY_RANK = {Spread.GEOMETRIC: _geometric, Spread.UNIFORM: _uniform}


class Eviction(StrEnum):
    """Which nodes are left out when the sequences have more to expand than fit in a draft step."""

    PROBABILITY = "probability"  # the least likely nodes, of any sequence
    LRU = "lru"  # those of the sequence that has gone longest without a hit


@dataclass(frozen=True, slots=True)
class SpeculationConfig:
    """The controls. One that is None leaves its decision to the cost model."""

    mode: Mode | None = None
    lookahead: int | None = None  # the greatest depth of a proposed node
    confidence: float | None = None  # the least score of a proposed node
    branches: int | None = None  # the most nodes that one draft step expands
    spread: Spread | None = None
    fallback: Fallback | None = None
    long_match: int | None = None  # the shortest match that lookup uses. 0 turns lookup off.
    proposal: ProposalShape | None = None
    fast_forward: bool | None = None  # whether tokens that a grammar forces are proposed as certain
    guesses: bool | None = None  # whether nodes are guessed from what the draft said before

    def __post_init__(self) -> None:
        LOOKAHEAD_RANGE.check("lookahead", self.lookahead)
        UNIT.check("confidence", self.confidence)
        BRANCHES_RANGE.check("branches", self.branches)
        LONG_MATCH_RANGE.check("long_match", self.long_match)

    @classmethod
    def merged(cls, *sources: object) -> Self:
        """Collect the controls from the attributes of the same names. A later source overrides an earlier one."""
        values = {}
        for source in sources:
            for control in fields(cls):
                if (value := getattr(source, control.name, None)) is not None:
                    values[control.name] = value
        return cls(**values)

    @property
    def classical(self) -> bool:
        """Whether this is textbook speculative decoding, whose chain ends where the user says and not where it pays."""
        return self.proposal == ProposalShape.CHAIN and self.confidence is not None

    @property
    def fast_forwards(self) -> bool:
        return self.fast_forward is not False and self.mode != Mode.AR

    def depth(self, default: int) -> int:
        return 0 if self.mode == Mode.AR else (self.lookahead or default)
