"""What makes the proposal after a miss."""

from enum import StrEnum
from typing import NamedTuple


class Fallback(StrEnum):
    REDRAFT = "redraft"
    SHORT = "short"
    NGRAM = "ngram"
    AR = "ar"
    AUTO = "auto"  # whichever of the others the policy expects to be fastest


class Source(NamedTuple):
    """Where a fallback's tokens come from, as a share of the lookahead. With neither, there is no proposal."""

    redrafted: float = 0.0  # by the draft, while the target waits
    copied: float = 0.0  # or else from an n-gram match, at once


FALLBACKS = {
    Fallback.REDRAFT: Source(redrafted=1.0),
    Fallback.SHORT: Source(redrafted=0.5),
    Fallback.NGRAM: Source(copied=1.0),
    Fallback.AR: Source(),
}
