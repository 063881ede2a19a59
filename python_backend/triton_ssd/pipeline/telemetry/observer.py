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

    label: str  # the client's name for the request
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

    def cache_queried(self, hit: bool) -> None:
        """A round of `ssd` has ended in a hit or a miss."""

    def evicted(self, nodes: int) -> None:
        """Expanded nodes were dropped, because the text went another way."""

    def crowded_out(self, nodes: int) -> None:
        """Nodes were left out of a call's first draft step, because the sequences together exceed its capacity."""

    def proposed(self, mode: Mode, nodes: int, matched: bool) -> None:
        """A sequence had a round in this mode, which is never `auto`. Its prefill does not count."""

    def fell_back(self, kind: Fallback) -> None:
        """A sequence wanted a proposal from the draft, and its tree was empty."""

    def verified(self, drafted: int, accepted: int) -> None:
        """The target has accepted `accepted` tokens of a proposal of depth `drafted`, which is never 0."""

    def first_token(self, seconds: float) -> None:
        """A request got its first token, `seconds` after it arrived."""

    def next_tokens(self, count: int, seconds: float) -> None:
        """A later round gave a sequence `count` tokens at once, `seconds` after its previous ones."""

    def round_ended(self, seconds: float, verifier_bubble: float, speculator_bubble: float) -> None:
        """A round with a decoding sequence has ended. A bubble is its time with no call to that model in flight."""

    def preempted(self) -> None:
        """A running sequence was set aside, to be recomputed."""

    def ended(self, summary: Summary) -> None:
        """This comes exactly once for each request that needs a model, refused ones too."""
