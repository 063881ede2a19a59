"""The server that a benchmark measures."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from triton_ssd.bench.measure import Label, ServerContender
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.config.settings import Settings
from triton_ssd.engines.replay.clock import PausingClock
from triton_ssd.serve.triton.server import ANSWER_SECONDS, Server
from triton_ssd.speculation.config import Mode
from triton_ssd.text.chat.templates.files import read_template
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import Client


@dataclass
class BenchServer:
    server: Server
    client: Client
    simulated: str = ""  # If its engines only pretend: how, in words. Every table, file and plot then says so.
    clock: PausingClock = field(default_factory=PausingClock)  # Only a simulation ever pauses it.

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return served_tokenizer(self.server.plans[0].checkpoint, self.server.settings)

    @property
    def context(self) -> int:
        return self.server.plans[0].max_context

    @property
    def shares_a_device(self) -> bool:
        """Whether what the draft computes on is lost to the target."""
        placements = [plan.placement for plan in self.server.plans]
        used = [
            {("cuda", gpu) for gpu in each.gpus} or {("cpu", core) for core in each.cores.all} for each in placements
        ]
        return len(used) > 1 and bool(used[0] & used[1])

    def contenders(self, labels: Sequence[Label]) -> list[ServerContender]:
        dtype = "+".join(dict.fromkeys(plan.dtype for plan in self.server.plans))
        exact = self.server.plans[0].is_exact
        labels = [replace(label, dtype=dtype, is_exact=exact, gpus=self._gpus(label.mode)) for label in labels]
        return [ServerContender(self.client, label, clock=self.clock.now) for label in labels]

    def _gpus(self, mode: str) -> int | None:
        """`auto` may leave the draft idle, but needs its GPU all the same."""
        plans = self.server.plans[:1] if mode == Mode.AR else self.server.plans
        used = {gpu for plan in plans for gpu in plan.placement.gpus}
        return len(used) if used and not self.simulated else None


def served_tokenizer(target: Checkpoint, settings: Settings) -> Tokenizer:
    """It makes the same tokens of a prompt as a server with these settings does."""
    variables = json.loads(settings.chat_template_kwargs or "{}")
    return Tokenizer(target, read_template(settings.chat_template), variables, settings.tool_format)


@contextmanager
def connected_to(server: Server, simulated: str = "", clock: PausingClock | None = None) -> Iterator[BenchServer]:
    with Client(server.url(), timeout=ANSWER_SECONDS) as client:
        yield BenchServer(server, client, simulated, clock or PausingClock())
