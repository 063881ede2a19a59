"""What the pipeline tells about itself: events for an observer, and a status to ask for."""

from dataclasses import dataclass
from enum import StrEnum

from triton_ssd.pipeline.request import Stats
from triton_ssd.speculation.fallback import Fallback
from triton_ssd.speculation.messages import KvUsage, Mode
from triton_ssd.speculation.policy import Choice


class Ending(StrEnum):
    """The finish reasons, and the ways to end with an error."""

    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"
    DEADLINE = "deadline"
    ERROR = "error"
    INVALID = "invalid"  # refused, because it can never be served
    UNAVAILABLE = "unavailable"  # refused, because the server is full, stopping or without its target


@dataclass(frozen=True, slots=True)
class Summary:
    """A request that has ended. It holds none of its text."""

    label: str  # the client's own words
    mode: Mode
    ending: Ending
    prompt_tokens: int
    output_tokens: int
    seconds: float  # since it arrived
    stats: Stats
    error: str = ""


@dataclass(frozen=True, slots=True)
class Status:
    running: int
    waiting: int
    draft_down: str  # why, or empty while it is up
    target_down: str
    target_kv: KvUsage  # as of the latest reply
    draft_kv: KvUsage
    branches: int  # in the speculation cache
    choice: Choice | None = None  # the latest in `auto` mode


class Observer:
    """Does nothing. A subclass is called in the middle of a round, so it must neither block nor raise."""

    def looked_up(self, hit: bool) -> None:
        """A sequence's outcome was looked up in the speculation cache."""

    def evicted(self, branches: int) -> None:
        """So many branches left the cache unused."""

    def crowded_out(self, branches: int) -> None:
        """So many were not drafted, for lack of room in the cache."""

    def matched(self) -> None:
        """A long n-gram match took the place of the draft's proposal."""

    def followed(self, mode: Mode) -> None:
        """A sequence had a round in this mode, which is never `auto`. Its prefill does not count."""

    def fell_back(self, kind: Fallback) -> None:
        """After a miss, in a sequence's first round with a proposal, and in every round of `sd`."""

    def verified(self, drafted: int, accepted: int) -> None:
        """One sequence's proposal, never an empty one. The positions before `accepted` were accepted."""

    def first_token(self, seconds: float) -> None:
        """Since the request arrived."""

    def next_tokens(self, count: int, seconds: float) -> None:
        """A later round gave a sequence `count` tokens at once, `seconds` after its previous ones."""

    def round_ended(self, seconds: float, verifier_bubble: float, speculator_bubble: float) -> None:
        """A round in which something was decoding, and its seconds with no call to the target, or to the draft."""

    def preempted(self) -> None:
        """A running sequence was set aside, to be recomputed."""

    def ended(self, summary: Summary) -> None:
        """Exactly once for each request, refused ones too."""
