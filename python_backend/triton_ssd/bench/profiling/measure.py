"""Takes a running server through both studies."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from triton_ssd.bench.profiling.analyzer import Analyzer, Measurement
from triton_ssd.bench.profiling.plan import ProfilePlan, Variant
from triton_ssd.bench.profiling.studies import LOAD, SWEEP, Inputs, write_studies
from triton_ssd.bench.profiling.tools import Tools
from triton_ssd.config.settings import Settings
from triton_ssd.serve.ports import on_private_ports
from triton_ssd.serve.triton.server import Server
from triton_ssd.serve.triton.supervisor import Supervisor
from triton_ssd.speculation.config import Mode
from triton_ssd_client import Client

TRITON_FLAGS = ("--model-control-mode=explicit", "--load-model=*")
_WARM_UP_TOKENS = 8  # enough for the draft to prefill the prompt too


def server_settings(settings: Settings, plan: ProfilePlan) -> Settings:
    """Draft and target size their memory by the lookahead, so they get the longest."""
    longest = max(variant.lookahead for variant in (plan.served, *plan.swept))
    return on_private_ports(settings).replace(lookahead=longest)


def set_variant(variant: Variant, repository: Path) -> None:
    file = repository / "orchestrator" / "config.pbtxt"
    config = _read(file)
    for name, value in variant.parameters.items():
        config.parameters[name].string_value = value
    file.write_text(text_format.MessageToString(config), encoding="utf-8")


def read_variant(file: Path) -> Variant:
    """The file is a config.pbtxt that came from `set_variant`."""
    mode, lookahead, branches = (_read(file).parameters[name].string_value for name in Variant._fields)
    return Variant(Mode(mode), int(lookahead), int(branches) if mode == Mode.SSD else None)


def _read(file: Path) -> model_config_pb2.ModelConfig:
    # Model Analyzer's tritonclient may be later than ours.
    return text_format.Parse(file.read_bytes(), model_config_pb2.ModelConfig(), allow_unknown_field=True)


@dataclass(frozen=True)
class Profile:
    loads: list[Measurement]  # by rising clients
    sweep: list[tuple[Variant, Measurement]]  # the fastest first


def measure(
    server: Server, tools: Tools, plan: ProfilePlan, inputs: Inputs, folder: Path, show: Callable[[str], None]
) -> Profile:
    write_studies(folder, plan, inputs, server.settings.grpc_port)
    show("Reading the prompts")
    _warm_up(server, inputs)
    with closing(Supervisor(server, held_back=lambda: 0)) as supervisor:
        analyzer = Analyzer(tools, supervisor, show)
        loads = analyzer.run(folder / LOAD, len(plan.clients))
        sweep = analyzer.run(folder / SWEEP, 1 + len(plan.swept))  # last, since it leaves another variant loaded
    sweep.sort(key=lambda each: each.mean_seconds)
    configs = folder / SWEEP / "output_model_repository"
    named = [(read_variant(configs / each.name / "config.pbtxt"), each) for each in sweep]
    return Profile(sorted(loads, key=lambda each: each.clients), named)


def _warm_up(server: Server, inputs: Inputs) -> None:
    """perf_analyzer repeats its prompts, so their KV is reused. Without this, only the first row would prefill."""
    with Client(server.url(), timeout=server.settings.request_timeout) as client:
        for job in inputs.jobs:
            client.generate(job.prompt, max_tokens=min(job.max_tokens, _WARM_UP_TOKENS), ignore_eos=True)
