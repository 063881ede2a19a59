"""What a user may set about speculation. Each control is a bound or a score in `selection.py`'s rule."""

import math
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Self

from triton_ssd.errors import RequestError
from triton_ssd.speculation.lookup import LONGEST_MATCH, SHORTEST_MATCH
from triton_ssd.speculation.messages import MAX_BRANCHES, MAX_LOOKAHEAD
from triton_ssd.speculation.scoring import Spread

DEFAULT_LOOKAHEAD = 16
DEFAULT_CAPACITY = 64
REDRAFT_STEPS = 5  # a whole lookahead, for a fallback, if none is set


class Mode(StrEnum):
    """When the draft grows the tree."""

    AUTO = "auto"  # as in whichever of the others the policy expects to be fastest
    AR = "ar"  # never
    SD = "sd"  # while the target waits
    SSD = "ssd"  # while the target verifies, too


class ProposalShape(StrEnum):
    """Of a proposal."""

    TREE = "tree"  # wherever the target can verify one
    CHAIN = "chain"  # the likeliest path alone


class Fallback(StrEnum):
    """What `ssd` does after a miss."""

    REDRAFT = "redraft"
    SHORT = "short"
    NGRAM = "ngram"
    AR = "ar"
    AUTO = "auto"


# The share of the lookahead for which the target waits, in draft steps. `auto` leaves that to the rule.
WAITS = {Fallback.REDRAFT: 1.0, Fallback.SHORT: 0.5, Fallback.NGRAM: 0.0, Fallback.AR: 0.0}


class Eviction(StrEnum):
    """Who gives way when the sequences have more nodes to expand than a draft step takes."""

    PROBABILITY = "probability"  # the least likely nodes, whoever they belong to
    LRU = "lru"  # the sequence that has gone longest without a hit


@dataclass(frozen=True, slots=True)
class SpeculationConfig:
    """What is left as None bounds nothing."""

    mode: Mode | None = None
    lookahead: int | None = None  # the greatest depth of a proposed node
    confidence: float | None = None  # and its least score
    branches: int | None = None  # the most nodes that one draft step expands
    spread: Spread | None = None
    fallback: Fallback | None = None
    long_match: int | None = None  # the shortest match that adds nodes. 0: none does.
    proposal: ProposalShape | None = None
    fast_forward: bool | None = None  # whether tokens that a grammar forces are proposed as certain

    def __post_init__(self) -> None:
        limits = {
            "lookahead": (1, MAX_LOOKAHEAD),
            "confidence": (0, 1),
            "branches": (1, MAX_BRANCHES),
            "long_match": (0, LONGEST_MATCH),
        }
        for name, (least, most) in limits.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise RequestError(f"{name} must be from {least} to {most}")

    @classmethod
    def merged(cls, *sources: object) -> Self:
        """From the attributes of the same names, where a later source wins."""
        values = ((each.name, getattr(source, each.name, None)) for source in sources for each in fields(cls))
        return cls(**{name: value for name, value in values if value is not None})

    @property
    def classical(self) -> bool:
        """A chain whose end the user has set leaves the rule nothing to decide: its rows and steps count as free."""
        return self.proposal == ProposalShape.CHAIN and self.confidence is not None

    @property
    def fast_forwards(self) -> bool:
        return self.fast_forward is not False and self.mode != Mode.AR

    def depth(self, default: int) -> int:
        return 0 if self.mode == Mode.AR else self.lookahead or default

    def fixed_wait(self, mode: Mode, missed: bool) -> int | None:
        """The draft steps for which the target waits, or None if the rule decides."""
        if mode == Mode.AR or (mode == Mode.SSD and not missed):
            return 0
        if mode == Mode.SSD and self.fallback in WAITS:
            return math.ceil(WAITS[self.fallback] * (self.lookahead or REDRAFT_STEPS))
        return MAX_LOOKAHEAD if self.classical else None

    def shortest_match(self, mode: Mode, missed: bool) -> int:
        """That adds nodes, or 0 if none does."""
        if mode == Mode.SSD and missed and self.fallback in (Fallback.NGRAM, Fallback.AR):
            return SHORTEST_MATCH if self.fallback == Fallback.NGRAM else self.long_match or 0
        return SHORTEST_MATCH if self.long_match is None else self.long_match
