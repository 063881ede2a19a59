"""What the models did for one request, and when. Only a request that asks for a timeline has one.

A call carries all running sequences. A timeline has that call's times, and the counts of its own sequence alone.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

MAX_EVENTS = 30_000  # about ten thousand rounds; later ones are left out


def now() -> float:
    """The pipeline's only clock is its event loop's."""
    return asyncio.get_running_loop().time()


@dataclass(slots=True)
class Event:
    lane: str  # "target" and "draft" have calls, and "cache" has hits and misses
    name: str
    start: float  # in seconds since the request arrived
    end: float | None = None  # None for a hit or a miss, and for a call that is unanswered when the request ends
    details: dict[str, int | float] = field(default_factory=dict)


Span = Callable[[float], None]  # ends the event of a call in flight, given the seconds of its passes


class Timeline:
    def __init__(self, arrived: float) -> None:
        self.events: list[Event] = []
        self._arrived = arrived
        self._sent: Event | None = None
        self._verification: Event | None = None  # It lags behind, as a round is reported after the next is sent.

    def verifying(self, decoding: bool) -> Span:
        self._sent = self._add("target", "verify" if decoding else "prefill")
        return partial(self._close, self._sent)

    def proposed(self, drafted: int, nodes: int) -> None:
        self._verification = self._sent
        if self._verification:
            self._verification.details |= {"drafted": drafted, "nodes": nodes}

    def advanced(self, accepted: int, tokens: int) -> None:
        if self._verification:
            self._verification.details |= {"accepted": accepted, "tokens": tokens}

    def drafting(self, decoding: bool, target_idle: bool, nodes: int, steps: int) -> Span:
        name_ahead = "branches" if decoding else "prefill"
        name = "draft" if target_idle else name_ahead
        return partial(self._close, self._add("draft", name, nodes=nodes, steps=steps))

    def cache_queried(self, hit: bool) -> None:
        self._add("cache", "hit" if hit else "miss")

    def _close(self, event: Event, pass_seconds: float) -> None:
        event.end = now() - self._arrived
        event.details["pass_seconds"] = pass_seconds

    def _add(self, lane: str, name: str, **counts: int) -> Event:
        event = Event(lane, name, now() - self._arrived, details=dict(counts))
        if len(self.events) < MAX_EVENTS:
            self.events.append(event)
        return event
