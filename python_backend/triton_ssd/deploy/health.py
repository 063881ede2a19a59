"""How a server is doing, as `/health` tells it."""

from dataclasses import dataclass
from enum import StrEnum


class State(StrEnum):
    LOADING = "loading"
    READY = "ready"
    DEGRADED = "degraded"  # without the draft: the same text, only later
    DRAINING = "draining"
    FAILED = "failed"


@dataclass(frozen=True)
class Health:
    state: State
    reason: str = ""

    @property
    def serves(self) -> bool:
        return self.state in (State.READY, State.DEGRADED)
