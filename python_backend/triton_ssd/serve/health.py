"""How a server is doing, as `/health` tells it."""

from dataclasses import dataclass
from enum import StrEnum

from triton_ssd_client.tensors import MODEL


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

    def is_ready(self, model: str) -> bool | None:
        """The answer to Triton's probe of a model, or of the server if `model` is empty. None leaves it to Triton.

        Triton knows nothing of a drain. Version 2.51 misses a dead model, and later ones give up over a dead draft.
        """
        if not self.wants_requests:
            return False
        if self.state == State.DEGRADED:
            return {"": True, MODEL: True, "draft": False}.get(model)
        return None
