"""Takes a running server through both studies."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from triton_ssd.deploy.server import Server
from triton_ssd.deploy.supervisor import Supervisor
from triton_ssd.profiling.analyzer import Analyzer, Measurement, config_file
from triton_ssd.profiling.inputs import Inputs
from triton_ssd.profiling.plan import Plan, Variant
from triton_ssd.profiling.stage import read_variant
from triton_ssd.profiling.studies import LOAD, SWEEP, write_studies
from triton_ssd.profiling.tools import Tools
from triton_ssd_client import Client

_WARM_UP_TOKENS = 8  # enough for the draft to read the prompt too


@dataclass(frozen=True)
class Profile:
    loads: list[Measurement]  # by rising clients
    sweep: list[tuple[Variant, Measurement]]  # the fastest first

    @property
    def winner(self) -> Variant:
        return self.sweep[0][0]


def measure(
    server: Server, tools: Tools, plan: Plan, inputs: Inputs, folder: Path, show: Callable[[str], None]
) -> Profile:
    write_studies(folder, plan, inputs, server.settings.grpc_port)
    show("Reading the prompts")
    _warm_up(server, inputs)
    with closing(Supervisor(server, held_back=lambda: 0)) as supervisor:
        analyzer = Analyzer(tools, supervisor, show)
        loads = analyzer.run(folder / LOAD, len(plan.clients))
        sweep = analyzer.run(folder / SWEEP, 1 + len(plan.swept))  # last, since it leaves another variant loaded
    sweep.sort(key=lambda each: each.mean_seconds)
    named = [(read_variant(config_file(folder / SWEEP, each)), each) for each in sweep]
    return Profile(sorted(loads, key=lambda each: each.clients), named)


def _warm_up(server: Server, inputs: Inputs) -> None:
    """perf_analyzer repeats its prompts, so their KV is reused. Else the first measurement would read them."""
    with Client(server.url(), timeout=server.settings.request_timeout) as client:
        for job in inputs.jobs:
            client.generate(job.prompt, max_tokens=min(job.max_tokens, _WARM_UP_TOKENS), ignore_eos=True)
