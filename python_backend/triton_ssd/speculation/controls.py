"""What a user may set about speculation, and the tactic for one round that fills in the rest."""

from dataclasses import dataclass, fields
from enum import StrEnum
from typing import NamedTuple, Self

from triton_ssd.errors import RequestError
from triton_ssd.speculation.messages import MAX_BRANCHES, MAX_LOOKAHEAD, Mode, Proposal, SequenceId, Stem, Tokens
from triton_ssd.speculation.ngram import LONGEST_MATCH

DEFAULT_LOOKAHEAD = 5
DEFAULT_BRANCHES = 8
LOOKAHEAD_CEILING = 16  # for one that varies
_MAX_CANDIDATES = 16


class Spread(StrEnum):
    """How a sequence's branches are spread over the outcomes."""

    BEST_FIRST = "best-first"
    GEOMETRIC = "geometric"
    UNIFORM = "uniform"


class Fallback(StrEnum):
    """What makes the proposal after a miss."""

    REDRAFT = "redraft"  # The target waits for the draft.
    SHORT = "short"  # The same, for half the lookahead.
    NGRAM = "ngram"  # a lookup in prompt and output
    AR = "ar"  # no proposal
    AUTO = "auto"  # whichever of these the policy expects to be fastest


FALLBACKS = tuple(fallback for fallback in Fallback if fallback != Fallback.AUTO)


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


class Tactic(NamedTuple):
    """How one sequence gets its proposal in one round. Nothing is left open, and nothing is `auto`."""

    mode: Mode = Mode.AR
    lookahead: int = 0  # for the draft
    confidence: float = 0.0
    branches: int = 0
    spread: Spread = Spread.BEST_FIRST
    fallback: Fallback = Fallback.REDRAFT
    after_match: tuple[int, ...] = (0,) * (LONGEST_MATCH + 1)  # [n]: how many tokens to copy after a match of n

    @property
    def redraft_lookahead(self) -> int:
        """0 for a fallback that does not wait for the draft."""
        return {Fallback.REDRAFT: self.lookahead, Fallback.SHORT: (self.lookahead + 1) // 2}.get(self.fallback, 0)

    @property
    def top_n(self) -> int:
        """The candidates to ask for at each position. An adaptive lookahead needs only the best."""
        return min(4 + self.branches // 4, _MAX_CANDIDATES) if self.mode == Mode.SSD else int(self.confidence > 0)

    def stem(self, sequence: SequenceId, tokens: Tokens, lookahead: int) -> Stem:
        # In `ssd`, an extra step ranks the bonus token after full acceptance.
        return Stem(sequence, tokens, lookahead + (self.mode == Mode.SSD), self.top_n, self.confidence)

    def trim(self, drafted: Proposal, lookahead: int) -> Proposal:
        """The step at which the draft grew unsure is paid for: `ssd` uses it as that extra step, `sd` as a token."""
        steps = min(len(drafted.tokens), drafted.sure(self.confidence) + 1)
        return drafted.cut(min(lookahead, max(0, steps - (self.mode == Mode.SSD))))

    def __str__(self) -> str:
        parts = [str(self.mode)]
        if self.lookahead:
            parts.append(
                f"lookahead {self.lookahead}" + f" at confidence {self.confidence:.2g}" * bool(self.confidence)
            )
        if self.branches:
            parts += [f"{self.branches} branches", f"fallback {self.fallback}"]
        if matches := [length for length, tokens in enumerate(self.after_match) if tokens]:
            parts.append(f"n-gram matches from {matches[0]} tokens")
        return ", ".join(parts)
