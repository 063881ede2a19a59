"""How a server is doing, as `/health` tells it."""

from dataclasses import dataclass
from enum import StrEnum


class State(StrEnum):
    LOADING = "loading"
    READY = "ready"
    DEGRADED = "degraded"  # without the draft: the same text, only later
    LEAVING = "leaving"  # about to drain, and serving what load balancers send until they have noticed
    DRAINING = "draining"
    FAILED = "failed"


@dataclass(frozen=True)
class Health:
    state: State
    reason: str = ""

    @property
    def wants_requests(self) -> bool:
        return self.state in (State.READY, State.DEGRADED)

    @property
    def takes_requests(self) -> bool:
        return self.wants_requests or self.state == State.LEAVING
