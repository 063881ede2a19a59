"""What the models did for one request, and when. Only a request that asks for a timeline has one.

A call carries all running sequences. A timeline has that call's times, and the counts of its own sequence alone.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from triton_ssd.speculation.messages import Stem

MAX_EVENTS = 30_000  # about ten thousand rounds; later ones are left out


@dataclass(slots=True)
class Event:
    lane: str  # "target" and "draft" have calls, and "cache" has lookups
    name: str
    start: float  # in seconds since the request arrived
    end: float | None = None  # None for a lookup, and for a call that is unanswered when the request ends
    details: dict[str, int | float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Span:
    """A call in flight."""

    event: Event
    arrived: float

    def close(self, pass_seconds: float) -> None:
        self.event.end = time.perf_counter() - self.arrived
        self.event.details["pass_seconds"] = pass_seconds


class Timeline:
    def __init__(self, arrived: float) -> None:
        self.events: list[Event] = []
        self._arrived = arrived
        self._verification: Event | None = None

    def verifying(self, decoding: bool, drafted: int) -> Span:
        self._verification = self._add("target", "verify" if decoding else "prefill", drafted=drafted)
        return Span(self._verification, self._arrived)

    def advanced(self, accepted: int, tokens: int) -> None:
        if self._verification:
            self._verification.details |= {"accepted": accepted, "tokens": tokens}

    def drafting(self, decoding: bool, target_idle: bool, stems: Sequence[Stem]) -> Span:
        name = "draft" if target_idle else "branches" if decoding else "prefill"
        return Span(self._add("draft", name, stems=len(stems), steps=max(stem.steps for stem in stems)), self._arrived)

    def looked_up(self, hit: bool) -> None:
        self._add("cache", "hit" if hit else "miss")

    def _add(self, lane: str, name: str, **counts: int) -> Event:
        event = Event(lane, name, time.perf_counter() - self._arrived, details=dict(counts))
        if len(self.events) < MAX_EVENTS:
            self.events.append(event)
        return event
