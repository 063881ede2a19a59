"""What a user may set about speculation. The policy fills in the rest, and makes a tactic of it."""

from dataclasses import dataclass, fields
from typing import Self

from triton_ssd.errors import RequestError
from triton_ssd.speculation.fallback import Fallback
from triton_ssd.speculation.messages import MAX_BRANCHES, MAX_LOOKAHEAD, Mode
from triton_ssd.speculation.ngram import LONGEST_MATCH
from triton_ssd.speculation.spread import Spread

DEFAULT_LOOKAHEAD = 5
DEFAULT_BRANCHES = 8
LOOKAHEAD_CEILING = 16  # for one that varies


@dataclass(frozen=True, slots=True)
class Controls:
    """What is left as None is chosen by the policy in `auto` mode, and has a plain default in the others."""

    mode: Mode | None = None
    lookahead: int | None = None
    confidence: float | None = None  # A proposal ends once the draft is less sure of all of it than this.
    branches: int | None = None  # for one sequence
    spread: Spread | None = None
    fallback: Fallback | None = None
    long_match: int | None = None  # An n-gram match of so many tokens replaces the draft's proposal. 0: none does.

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

    def longest_proposal(self, ceiling: int) -> int:
        """`ceiling` bounds a lookahead that varies and was not set."""
        if self.mode == Mode.AR:
            return 0
        return self.lookahead or (ceiling if self.mode == Mode.AUTO or self.confidence else DEFAULT_LOOKAHEAD)
