"""The real server at another machine's speed: a recording of the real pair takes the place of both models."""

import gc
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from triton_ssd.bench.contenders import Job, Progress
from triton_ssd.bench.recording import record_candidates, record_texts
from triton_ssd.bench.stage import served_tokenizer
from triton_ssd.bench.workload import Workload
from triton_ssd.checkpoints.hub import download
from triton_ssd.deploy.plans import plan_target
from triton_ssd.deploy.server import prepare_models
from triton_ssd.deploy.settings import Settings
from triton_ssd.engines.replay import Costs, Simulation, Take
from triton_ssd.errors import StartupError
from triton_ssd.sampling.settings import Acceptance, Sampling
from triton_ssd.text.tokenizer import Tokenizer

_MAX_MILLISECONDS = 10_000
_FILE = "simulation.msgpack"
_MODEL = """from pathlib import Path

from triton_ssd.backend.replay import {base}


class TritonPythonModel({base}):
    file = Path(__file__).with_name("{file}")
"""


def parse_costs(text: str) -> Costs:
    try:
        verification, draft_step = map(float, text.split(","))
        if all(0 < each <= _MAX_MILLISECONDS for each in (verification, draft_step)):
            return Costs(verification / 1000, draft_step / 1000)
    except ValueError:
        pass
    raise StartupError(
        f"--simulate cannot be {text!r:.80}.",
        f"Give the milliseconds of a verification and of a draft step, above 0 and up to {_MAX_MILLISECONDS}: 15,1.6",
    )


def simulate(settings: Settings, workload: Workload, costs: Costs, progress: Progress) -> Simulation:
    if settings.acceptance != Acceptance.SHARED_NOISE:
        cause = f"Under --acceptance {settings.acceptance} the text depends on the proposals, so it cannot be replayed."
        raise StartupError(cause, "Leave out --acceptance or --simulate.")
    target = plan_target(settings)
    tokenizer = served_tokenizer(download(target.checkpoint, weights=False), settings)
    workload.check(tokenizer, target.max_context)
    jobs = [job for wave in workload.waves(tokenizer) for job in wave]
    return Simulation(record(settings, jobs, workload.max_tokens, progress), costs)


def record(settings: Settings, jobs: Sequence[Job], max_tokens: int, progress: Progress) -> tuple[Take, ...]:
    """What the pair does for each job. Only its prompt, its temperature and its seed count."""
    settings, (target, *draft) = prepare_models(settings, lambda line: progress(line.text))
    tokenizer = served_tokenizer(target.checkpoint, settings)
    takes = list(dict.fromkeys(_blank(job, tokenizer) for job in jobs))

    def recording(what: str) -> None:
        progress(f"recording {what}")

    takes = record_texts(target, takes, max_tokens, tokenizer.end_tokens, recording)
    takes = record_candidates(draft[0], takes, recording) if draft else takes
    gc.collect()  # The models' memory goes back before a server starts.
    return tuple(takes)


def install(simulation: Simulation, repository: Path) -> None:
    """Replace the repository's target and draft. The other models stay as `serve` runs them."""
    data = msgspec.msgpack.encode(simulation)
    for role in ("target", "draft"):
        if (folder := repository / role / "1").exists():
            (folder / _FILE).write_bytes(data)
            (folder / "model.py").write_text(_MODEL.format(base=f"Replay{role.title()}Model", file=_FILE))


def _blank(job: Job, tokenizer: Tokenizer) -> Take:
    """With the prompt and the sampling that the server will make of this job."""
    temperature = float(np.float32(job.temperature))  # as its tensor holds it
    return Take(tokenizer.encode_prompt(job.prompt), Sampling.from_request(temperature, seed=job.seed), ())
