"""The two runs of Model Analyzer, each a folder with its configuration and its input file.

Every path in them is relative, because Model Analyzer splits the commands that it builds at spaces and at `=`.
"""

import json
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from triton_ssd.api.tensors import REQUEST
from triton_ssd.bench.measure import Job
from triton_ssd.bench.profiling.plan import ProfilePlan, Variant
from triton_ssd.bench.workload import Workload
from triton_ssd.checkpoints.hub import download
from triton_ssd.config.plans import find_target
from triton_ssd.config.preparation import served_tokenizer
from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import Options
from triton_ssd_client.conversion import Tensors, to_inputs

LOAD, SWEEP = "load", "sweep"
CONFIG, INPUT = "config.yaml", "input.json"

_COMMON = """
triton_launch_mode: remote
triton_grpc_endpoint: 127.0.0.1:{port}
export_path: .
dcgm_disable: true
duration_seconds: 1
run_config_search_mode: brute
run_config_search_disable: true
inference_output_fields: [model_name, model_config_path, concurrency, perf_throughput, perf_latency_avg,
  perf_latency_p99]

# A slow machine may take long. The server ends a request that hangs.
perf_analyzer_timeout: 86400
perf_analyzer_flags:
  async: true
  streaming: true
  input-data: [input.json]
  # Three windows, each of at least a second and one pass through the prompts. Prompts differ, so windows may.
  measurement-mode: count_windows
  measurement-request-count: {requests}
  stability-percentage: 999
  # GPU metrics are off.
  collect-metrics: false
  metrics-url: ""
  metrics-interval: ""
"""
_LOAD = """# The ensemble by concurrency. In this folder: model-analyzer profile -f config.yaml
profile_models:
  ensemble:
    cpu_only: true
    parameters:
      concurrency: {clients}

# It is measured as it is served. See as-served/ensemble/config.pbtxt.
model_repository: as-served
reload_model_disable: true
"""
_AS_SERVED = """# The ensemble, described to Model Analyzer as a plain model. This is never loaded.
# For an ensemble it would take no list of concurrencies, and give the steps batchers and further instances.
name: "ensemble"
max_batch_size: 1
instance_group { count: 1 kind: KIND_CPU }
"""
_SWEEP = """# A sweep of the orchestrator's parameters. In this folder: model-analyzer profile -f config.yaml
# The server needs --model-control-mode=explicit --load-model='*', and input.json holds its target's token ids.
profile_models:
  orchestrator:
    cpu_only: true
    parameters:
      concurrency: {clients}
    model_config_parameters:
      parameters:
{parameters}

# With the clients fixed, the lowest mean latency is the highest throughput, and no window's edge blurs it.
objectives: [perf_latency_avg]
"""


@dataclass(frozen=True)
class Inputs:
    """The requests that perf_analyzer sends."""

    jobs: Sequence[Job]  # one for each of the most clients, at least
    sweep_jobs: Sequence[Job]  # the first of them
    tokenizer: Tokenizer

    @classmethod
    def of(cls, settings: Settings, workload: Workload) -> Self:
        """This needs the target's tokenizer, but not its weights."""
        target = download(find_target(settings), weights=False)
        tokenizer = served_tokenizer(target, settings)
        workload.check(tokenizer, target.context_within(settings.max_context))
        jobs = workload.jobs(tokenizer, workload.temperatures[0])
        few = jobs[: max(workload.num_prompts, min(workload.clients))]
        return cls(jobs, few, tokenizer)

    def for_ensemble(self) -> str:
        requests = []
        for job in self.jobs:
            options: Options = {**_fixed_work(job), "temperature": job.temperature, "seed": job.seed}
            requests.append(to_inputs(job.prompt, options, stream=True))
        return _input_file(requests)

    def for_orchestrator(self) -> str:
        """What preprocessing would make of the same requests."""
        requests: list[Tensors] = []
        for job in self.sweep_jobs:
            sampling = {"temperature": job.temperature, "seed": job.seed}
            prompt = self.tokenizer.encode_prompt(job.prompt)
            request = {**_fixed_work(job), "stream": True, "sampling": sampling, "prompt": prompt}
            requests.append({REQUEST: [json.dumps(request)]})
        return _input_file(requests)


def _fixed_work(job: Job) -> Options:
    """All variants do the same work: an answer has its full length, and no repeat of a prompt finds the last one."""
    return {"max_tokens": job.max_tokens, "ignore_eos": True, "lookup_answers": False}


def _input_file(requests: Iterable[Tensors]) -> str:
    lines = ",\n".join(f"  {json.dumps(request)}" for request in requests)
    return f'{{"data": [\n{lines}\n]}}\n'


def write_studies(folder: Path, plan: ProfilePlan, inputs: Inputs, grpc_port: int) -> None:
    """Deletes earlier ones, or Model Analyzer would take the figures from their checkpoints."""
    try:
        for study in earlier_studies(folder):
            shutil.rmtree(study)
        for name, text in _files(plan, inputs, grpc_port).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        remedy = "Give --output a folder that you can write to."
        raise StartupError(f"Cannot write to {folder}: {error.strerror or error}.", remedy) from error


def earlier_studies(folder: Path) -> list[Path]:
    return [folder / name for name in (LOAD, SWEEP) if os.path.lexists(folder / name)]


def _files(plan: ProfilePlan, inputs: Inputs, port: int) -> dict[str, str]:
    load = _LOAD.format(clients=list(plan.clients))
    sweep = _SWEEP.format(clients=list(plan.clients[:1]), parameters=_parameters(plan.swept))
    return {
        f"{LOAD}/{CONFIG}": load + _COMMON.format(port=port, requests=len(inputs.jobs)),
        f"{LOAD}/{INPUT}": inputs.for_ensemble(),
        f"{LOAD}/as-served/ensemble/config.pbtxt": _AS_SERVED,
        f"{SWEEP}/{CONFIG}": sweep + _COMMON.format(port=port, requests=len(inputs.sweep_jobs)),
        f"{SWEEP}/{INPUT}": inputs.for_orchestrator(),
    }


def _parameters(variants: Sequence[Variant]) -> str:
    """Model Analyzer tries every combination."""
    values = {name: [*dict.fromkeys(each.parameters[name] for each in variants)] for name in variants[0].parameters}
    return "\n".join(f"        {name}: {{string_value: {own}}}" for name, own in values.items())
