"""The server that a benchmark measures."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from triton_ssd.bench.measure import Label, ServerContender
from triton_ssd.config.preparation import served_tokenizer
from triton_ssd.config.settings import Settings
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.replay.clock import PausingClock
from triton_ssd.serve.triton.server import Server
from triton_ssd.speculation.config import Mode
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import Client


@dataclass
class BenchServer:
    triton: Server
    client: Client
    simulated: str = ""  # The simulated times in words, which every table, file and plot then shows.
    clock: PausingClock = field(default_factory=PausingClock)  # Only a simulation ever pauses it.

    @property
    def plans(self) -> Sequence[EnginePlan]:
        """The target's, and the draft's if it is a model."""
        return self.triton.plans

    @property
    def settings(self) -> Settings:
        return self.triton.settings

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return served_tokenizer(self.plans[0].checkpoint, self.settings)

    @property
    def shares_a_device(self) -> bool:
        """Whether the draft computes on a GPU or a core that the target uses too."""
        if len(self.plans) == 1:
            return False
        target, draft = (plan.placement for plan in self.plans)
        if target.gpus or draft.gpus:
            return not set(target.gpus).isdisjoint(draft.gpus)
        return not set(target.cores.all).isdisjoint(draft.cores.all)

    def contenders(self, labels: Sequence[Label]) -> list[ServerContender]:
        dtype = "+".join(dict.fromkeys(plan.dtype for plan in self.plans))
        exact = self.plans[0].is_exact
        labels = [replace(label, dtype=dtype, is_exact=exact, gpus=self._gpus(label.mode)) for label in labels]
        return [ServerContender(self.client, label, clock=self.clock.now) for label in labels]

    def _gpus(self, mode: str) -> int | None:
        """`auto` may leave the draft idle, but needs its GPU all the same."""
        plans = self.plans[:1] if mode == Mode.AR else self.plans
        used = {gpu for plan in plans for gpu in plan.placement.gpus}
        return len(used) if used and not self.simulated else None
