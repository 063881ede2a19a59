"""The server that a benchmark measures."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from triton_ssd.bench.contenders import Label, ServerContender
from triton_ssd.deploy.server import Server
from triton_ssd.text.chat_format import read_template
from triton_ssd.text.tokenizer import Tokenizer
from triton_ssd_client import Client

ANSWER_SECONDS = 3600


@dataclass
class Stage:
    server: Server
    client: Client
    simulated: str = ""  # If its engines only pretend: how, in words. Every table, file and plot then says so.

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.server.plans[0].checkpoint, read_template(self.server.settings.chat_template))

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
        return [ServerContender(self.client, replace(label, dtype=dtype)) for label in labels]


@contextmanager
def staged(server: Server, simulated: str = "") -> Iterator[Stage]:
    with Client(server.url(), timeout=ANSWER_SECONDS) as client:
        yield Stage(server, client, simulated)
