"""The real server at another machine's speed. This records the target's texts, and `engines/replay/` plays them.

Both engines are replaced by ones that sleep for as long as a pass would take. All else takes its real time.

- The target answers each prompt once, before the server starts. Its text depends on no mode or control.
- The real draft runs inside the server, for each node that no earlier run has had. Meanwhile the clock of the models,
  the orchestrator and the client stands still. Such a pause leaves the CPU's caches cold, so `sd` and `ssd` look a
  little slower than they are beside `ar`.
- The time of a pass depends only on its rows, by an H100's curve that is scaled to the two given times. The context
  adds nothing, a prompt takes one pass, and each model has a GPU of its own.
- Requests share a draft step by their scores, as on a CPU, whereas the CUDA draft gives each as many rows.

The texts and the draft's answers are kept on disk, as a cache.
"""

import gc
import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

import msgspec
import numpy as np
from platformdirs import user_cache_path

from triton_ssd.bench.measure import Job, Progress
from triton_ssd.bench.workload import Workload
from triton_ssd.checkpoints.hub import download
from triton_ssd.config.context import choose_context
from triton_ssd.config.drafts import with_draft
from triton_ssd.config.engine import with_engine
from triton_ssd.config.plans import plan_target
from triton_ssd.config.preparation import fetch_models, served_tokenizer
from triton_ssd.config.settings import Settings
from triton_ssd.engines.interface import TargetEngine
from triton_ssd.engines.native.cpu.features import instruction_sets
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.replay.clock import PausingClock
from triton_ssd.engines.replay.recording import Costs, Recording, Simulation
from triton_ssd.errors import GenerationError, StartupError
from triton_ssd.sampling.acceptance import CHILDREN, LEAST_CANDIDATE
from triton_ssd.sampling.settings import Acceptance, Sampling
from triton_ssd.speculation.messages import Outcome
from triton_ssd.speculation.paths import Tokens
from triton_ssd.text.chat.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_FORMAT = 3
_BATCH = 32
_MAX_MILLISECONDS = 10_000
_KEPT_BYTES = 2**29  # of all recordings on disk
_SIMULATION_FILE, _CLOCK_FILE = "simulation.msgpack", "clock"
_MODEL = """from pathlib import Path

from triton_ssd.backend.replay import {base}


class TritonPythonModel({base}):
    simulation_file = Path(__file__).parents[2] / "{simulation_file}"
    clock_file = Path(__file__).parents[2] / "{clock_file}"
"""


def record_texts(
    plan: EnginePlan, blanks: Sequence[Recording], max_tokens: int, end_tokens: frozenset[int], progress: Progress
) -> list[Recording]:
    """Gives each the target's text, up to and with an end token. The target is loaded only if a text is not on disk."""
    files = {_file(plan, blank, ".msgpack", max_tokens, sorted(end_tokens)): blank for blank in blanks}
    texts = {file: text for file in files if (text := _read(file))}
    if missing := [file for file in files if file not in texts]:
        room = max(len(files[file].prompt) for file in missing) + max_tokens + 1
        size = max(1, min(_BATCH, len(missing), plan.capacity.kv_tokens // room))
        with _running(plan.with_capacity(sequences=size, branches=size, lookahead=1, prefill_chunk=None)) as engine:
            for start in range(0, len(missing), size):
                batch = missing[start : start + size]
                which = f"{start + 1} to {start + len(batch)} of {len(missing)}"
                progress(f"recording the target's text for prompts {which}")
                written = _generate(engine, [files[file] for file in batch], max_tokens, plan.max_context, end_tokens)
                for file, text in zip(batch, written, strict=True):
                    texts[file] = text
                    _save(file, text)
    return [replace(blank, text=texts[file]) for file, blank in files.items()]


@contextmanager
def _running(plan: EnginePlan) -> Iterator[TargetEngine]:
    from triton_ssd.engines.loading import load_target

    engine = load_target(plan)
    try:
        yield engine
    except GenerationError as error:
        raise StartupError(f"Cannot record {plan}: {error}.", "Try the prompts without --simulate.") from error
    finally:
        engine.shutdown()


def _generate(
    engine: TargetEngine, blanks: list[Recording], max_tokens: int, context: int, ends: frozenset[int]
) -> list[Tokens]:
    limits = {str(index): min(max_tokens, context - len(blank.prompt)) for index, blank in enumerate(blanks)}
    texts: dict[str, list[int]] = {sequence: [] for sequence in limits}
    for (sequence, limit), blank in zip(limits.items(), blanks, strict=True):
        engine.open(sequence, blank.prompt, blank.sampling, len(blank.prompt) + limit)
    while limits:
        for sequence, result in engine.verify(dict.fromkeys(limits, ())).items():
            if isinstance(result, GenerationError):
                raise result
            if isinstance(result, Outcome):
                texts[sequence] += result.tokens
                if result.bonus in ends or len(texts[sequence]) == limits[sequence]:
                    engine.close(sequence)
                    del limits[sequence]
    return [tuple(text) for text in texts.values()]


def _file(plan: EnginePlan, recording: Recording, suffix: str, *more: object) -> Path:
    """Its name covers all that its contents depend on."""
    checkpoint, defaults = plan.checkpoint, asdict(Sampling())
    files = [file.resolve() for file in (checkpoint.folder / "config.json", *checkpoint.weight_files)]
    model = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    device = f"{len(plan.placement.gpus)} GPUs" if plan.placement.gpus else instruction_sets()
    engine = plan.engine, plan.dtype, plan.options, device, version("triton-ssd")
    sampling = {name: value for name, value in asdict(recording.sampling).items() if value != defaults[name]}
    digest = hashlib.sha256(msgspec.json.encode((_FORMAT, model, engine, recording.prompt, sampling, more)))
    return _folder() / f"{digest.hexdigest()[:32]}{suffix}"


def _folder() -> Path:
    return user_cache_path("triton-ssd") / "recordings"


def _tidy_folder() -> None:
    """Makes the folder, and deletes the files that were used longest ago until the rest are within the bound."""
    with suppress(OSError):  # Saving warns if the folder cannot be written.
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds the answers to the user's prompts.
        files = {file: file.stat() for file in _folder().iterdir() if file.is_file()}
        kept_bytes = 0
        for file in sorted(files, key=lambda file: files[file].st_mtime_ns, reverse=True):
            kept_bytes += files[file].st_size
            if kept_bytes > _KEPT_BYTES:
                file.unlink()


def _read(file: Path) -> Tokens:
    """It is empty if the file is missing or damaged."""
    text: Tokens = ()
    with suppress(OSError, msgspec.DecodeError):
        text = msgspec.msgpack.decode(file.read_bytes(), type=Tokens)
        file.touch()
    return text


def _save(file: Path, text: Tokens) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=file.parent) as staging:
            staged = Path(staging, file.name)
            staged.write_bytes(msgspec.msgpack.encode(text))
            staged.replace(file)
    except OSError as error:
        logger.warning("cannot keep a recording, so the next run makes it again: %s", error)


def parse_costs(text: str) -> Costs:
    with suppress(ValueError):
        verification, draft_step = map(float, text.split(","))
        if all(0 < each <= _MAX_MILLISECONDS for each in (verification, draft_step)):
            return Costs(verification / 1000, draft_step / 1000)
    raise StartupError(
        f"--simulate cannot be {text!r:.80}.",
        f"Give the milliseconds of a verification and a draft step, above 0 and up to {_MAX_MILLISECONDS}: 6.83,1.79",
    )


def simulate(settings: Settings, workload: Workload, costs: Costs, progress: Progress) -> Simulation:
    if settings.acceptance != Acceptance.SHARED_NOISE:
        cause = f"Under --acceptance {settings.acceptance} the text depends on the proposals, so it cannot be replayed."
        raise StartupError(cause, "Leave out --acceptance or --simulate.")
    settings = with_engine(settings, lambda text, _: progress(text))
    settings, _ = choose_context(with_draft(settings, lambda text, _: progress(text)))
    target = plan_target(settings)
    tokenizer = served_tokenizer(download(target.checkpoint, weights=False), settings)
    workload.check(tokenizer, target.max_context)
    jobs = [job for wave in workload.waves(tokenizer) for job in wave]
    return Simulation(record(settings, jobs, workload.max_tokens, progress), costs)


def record(settings: Settings, jobs: Sequence[Job], max_tokens: int, progress: Progress) -> tuple[Recording, ...]:
    """What the target writes for each job. Only its prompt, its temperature and its seed count."""
    target, *draft = fetch_models(settings, lambda text, _: progress(text))
    tokenizer = served_tokenizer(target.checkpoint, settings)
    _tidy_folder()
    blanks = [_blank(job, tokenizer) for job in jobs]
    recordings = record_texts(target, blanks, max_tokens, tokenizer.end_tokens, progress)
    gc.collect()  # The target's memory goes back before a server starts.
    return tuple(_with_answers(each, draft[0]) if draft else each for each in recordings)


def _with_answers(recording: Recording, draft: EnginePlan) -> Recording:
    """The server's draft fills the file, since only a run shows which nodes it needs."""
    file = _file(draft, recording, ".sqlite", CHILDREN, LEAST_CANDIDATE)
    return replace(recording, answers_file=os.fsencode(file))


class Installer:
    """Puts a simulation into a model repository. The clock is the server's from then on."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.clock = PausingClock()

    def __call__(self, repository: Path) -> None:
        """The orchestrator changes only its clock, and the models before and after it stay as `serve` runs them."""
        (repository / _SIMULATION_FILE).write_bytes(msgspec.msgpack.encode(self.simulation))
        self.clock = PausingClock.create(repository / _CLOCK_FILE)
        for name in ("orchestrator", "target", "draft"):
            if (file := repository / name / "1" / "model.py").exists():
                base = f"Replay{name.title()}Model"
                file.write_text(_MODEL.format(base=base, simulation_file=_SIMULATION_FILE, clock_file=_CLOCK_FILE))


def _blank(job: Job, tokenizer: Tokenizer) -> Recording:
    """A recording without its text: the prompt and the sampling that the server will make of this job."""
    temperature = float(np.float32(job.temperature))  # as its tensor holds it
    return Recording(tokenizer.encode_prompt(job.prompt), Sampling.from_request(temperature, seed=job.seed), ())
