"""What the pipeline tells about itself: events for an observer, and a status to ask for."""

from dataclasses import dataclass
from enum import StrEnum

from triton_ssd.pipeline.request import Stats
from triton_ssd.speculation.auto import Forecast
from triton_ssd.speculation.config import Fallback, Mode
from triton_ssd.speculation.messages import KvUsage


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
    expanded: int  # nodes, in all trees
    forecast: Forecast | None = None  # the latest in `auto` mode


class Observer:
    """Does nothing. A subclass is called in the middle of a round, so it must neither block nor raise."""

    def looked_up(self, hit: bool) -> None:
        """After a round of `ssd`: whether the outcome's node was expanded."""

    def evicted(self, nodes: int) -> None:
        """So many expanded nodes were dropped, because the text went another way."""

    def crowded_out(self, nodes: int) -> None:
        """So many were left out of the first step of a call, because the sequences together have too many."""

    def proposed(self, mode: Mode, nodes: int, matched: bool) -> None:
        """A sequence had a round in this mode, which is never `auto`. Its prefill does not count."""

    def fell_back(self, kind: Fallback) -> None:
        """A sequence wanted a proposal from the draft, and its tree was empty."""

    def verified(self, drafted: int, accepted: int) -> None:
        """The depth of one sequence's proposal, never 0. The positions before `accepted` were accepted."""

    def first_token(self, seconds: float) -> None:
        """Since the request arrived."""

    def next_tokens(self, count: int, seconds: float) -> None:
        """A later round gave a sequence `count` tokens at once, `seconds` after its previous ones."""

    def round_ended(self, seconds: float, verifier_bubble: float, speculator_bubble: float) -> None:
        """A round in which something was decoding, and its seconds with no call to the target, or to the draft."""

    def preempted(self) -> None:
        """A running sequence was set aside, to be recomputed."""

    def ended(self, summary: Summary) -> None:
        """Exactly once for each request that needs a model, refused ones too."""
