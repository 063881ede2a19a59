"""The real server at another machine's speed. A recording of the real pair takes the place of both models.

Recordings are kept on disk, and `engines/replay.py` plays them.
"""

import gc
import hashlib
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from platformdirs import user_cache_path

from triton_ssd.bench.measure import Job, Progress
from triton_ssd.bench.server import served_tokenizer
from triton_ssd.bench.workload import Workload
from triton_ssd.checkpoints.hub import download
from triton_ssd.config.context import choose_context
from triton_ssd.config.drafts import with_draft
from triton_ssd.config.plans import plan_target
from triton_ssd.config.preparation import fetch_models
from triton_ssd.config.settings import Settings
from triton_ssd.engines.interface import DraftEngine, Engine, TargetEngine
from triton_ssd.engines.native.cpu.features import instruction_sets
from triton_ssd.engines.plan import EnginePlan
from triton_ssd.engines.replay import Costs, Recording, Simulation
from triton_ssd.errors import GenerationError, StartupError
from triton_ssd.sampling.acceptance import CHILDREN, LEAST_RIVAL, Candidates
from triton_ssd.sampling.settings import Acceptance, Sampling
from triton_ssd.speculation.growth import expand_once
from triton_ssd.speculation.messages import Outcome, Tokens
from triton_ssd.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Part = TypeVar("Part")
EngineT = TypeVar("EngineT", bound=Engine)

_FORMAT = 2
_BATCH = 32
_MAX_MILLISECONDS = 10_000
_FILE = "simulation.msgpack"
_MODEL = """from pathlib import Path

from triton_ssd.backend.replay import {base}


class TritonPythonModel({base}):
    file = Path(__file__).with_name("{file}")
"""


def record_texts(
    plan: EnginePlan, takes: Sequence[Recording], max_tokens: int, end_tokens: frozenset[int], progress: Progress
) -> list[Recording]:
    """Give each take the target's text, up to and with an end token."""
    from triton_ssd.engines.loading import load_target

    def write(engine: TargetEngine, batch: list[Recording]) -> list[Tokens]:
        return _write(engine, batch, max_tokens, plan.max_context, end_tokens)

    files = [_file(plan, take, max_tokens, sorted(end_tokens)) for take in takes]
    missing = {file: take for file, take in zip(files, takes, strict=True) if _read(file, Tokens) is None}
    texts = _record(plan, load_target, write, missing, max_tokens, lambda done: progress(f"the target's text {done}"))
    return [replace(take, text=texts.get(file) or _read(file, Tokens)) for file, take in zip(files, takes, strict=True)]


def record_candidates(plan: EnginePlan, takes: Sequence[Recording], progress: Progress) -> list[Recording]:
    """Give each take the draft's candidates along its text."""
    from triton_ssd.engines.loading import load_draft

    kind, plan = tuple[Candidates, ...], replace(plan, shortlists=False)  # as on a GPU
    files = [_file(plan, take, take.text, CHILDREN, LEAST_RIVAL) for take in takes]
    missing = {file: take for file, take in zip(files, takes, strict=True) if _read(file, kind) is None}
    longest = max(len(take.text) for take in takes)
    new = _record(plan, load_draft, _follow, missing, longest, lambda done: progress(f"the draft's candidates {done}"))
    return [
        replace(take, candidates=new.get(file) or _read(file, kind)) for file, take in zip(files, takes, strict=True)
    ]


def _record(
    plan: EnginePlan,
    load: Callable[[EnginePlan], EngineT],
    run: Callable[[EngineT, list[Recording]], Sequence[Part]],
    missing: dict[Path, Recording],
    new_tokens: int,
    progress: Progress,
) -> dict[Path, Part]:
    """A model is loaded only if something is missing."""
    parts: dict[Path, Part] = {}
    if not missing:
        return parts
    room = max(len(take.prompt) for take in missing.values()) + new_tokens + 1
    files, size = list(missing), max(1, min(_BATCH, len(missing), plan.capacity.kv_tokens // room))
    capacity = replace(plan.capacity, sequences=size, branches=size, lookahead=1, prefill_chunk=None)
    with _running(load, replace(plan, capacity=capacity)) as engine:
        for start in range(0, len(files), size):
            batch = files[start : start + size]
            progress(f"for prompts {start + 1} to {start + len(batch)} of {len(files)}")
            for file, part in zip(batch, run(engine, [missing[file] for file in batch]), strict=True):
                parts[file] = part
                _save(file, part)
    return parts


@contextmanager
def _running(load: Callable[[EnginePlan], EngineT], plan: EnginePlan) -> Iterator[EngineT]:
    engine = load(plan)
    try:
        yield engine
    except GenerationError as error:
        raise StartupError(f"Cannot record {plan}: {error}.", "Try the prompts without --simulate.") from error
    finally:
        engine.shutdown()


def _write(
    engine: TargetEngine, takes: list[Recording], max_tokens: int, context: int, ends: frozenset[int]
) -> list[Tokens]:
    limits = {str(index): min(max_tokens, context - len(take.prompt)) for index, take in enumerate(takes)}
    texts: dict[str, list[int]] = {sequence: [] for sequence in limits}
    for (sequence, limit), take in zip(limits.items(), takes, strict=True):
        engine.open(sequence, take.prompt, take.sampling, len(take.prompt) + limit)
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


def _follow(engine: DraftEngine, takes: list[Recording]) -> list[tuple[Candidates, ...]]:
    """One step at each position of the texts."""
    by_id = {str(index): take for index, take in enumerate(takes)}
    candidates: dict[str, list[Candidates]] = {sequence: [] for sequence in by_id}
    for sequence, take in by_id.items():
        engine.open(sequence, take.prompt, take.sampling, len(take.prompt) + len(take.text))
    for position in range(max(len(take.text) for take in takes)):
        truth = {sequence: take.text[position] for sequence, take in by_id.items() if position < len(take.text)}
        grown = engine.grow(expand_once(dict.fromkeys(truth, ((),))), stopped=lambda: False)
        for sequence, token in truth.items():
            root = grown.expansions.get(sequence, {}).get(())
            candidates[sequence].append(root.candidates if root else {})
            engine.extend(sequence, (token,))
    for sequence in by_id:
        engine.close(sequence)
    return [tuple(each) for each in candidates.values()]


def _file(plan: EnginePlan, take: Recording, *more: object) -> Path:
    """Its name covers all that its contents depend on."""
    checkpoint, defaults = plan.checkpoint, asdict(Sampling())
    files = [file.resolve() for file in (checkpoint.folder / "config.json", *checkpoint.weight_files)]
    model = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    device = f"{len(plan.placement.gpus)} GPUs" if plan.placement.gpus else instruction_sets()
    engine = plan.engine, plan.dtype, plan.options, device, version("triton-ssd")
    sampling = {name: value for name, value in asdict(take.sampling).items() if value != defaults[name]}
    digest = hashlib.sha256(msgspec.json.encode((_FORMAT, model, engine, take.prompt, sampling, more)))
    return user_cache_path("triton-ssd") / "recordings" / f"{digest.hexdigest()[:32]}.msgpack"


def _read(file: Path, kind: Any) -> Any:
    """None if it is missing or damaged."""
    try:
        return msgspec.msgpack.decode(file.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None


def _save(file: Path, part: object) -> None:
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds the answers to the user's prompts.
        with tempfile.TemporaryDirectory(dir=file.parent) as staging:
            (connected_to := Path(staging, file.name)).write_bytes(msgspec.msgpack.encode(part))
            connected_to.replace(file)
    except OSError as error:
        logger.warning("cannot keep a recording, so the next run makes it again: %s", error)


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
    settings, _ = choose_context(with_draft(settings, lambda text, _: progress(text)))
    target = plan_target(settings)
    tokenizer = served_tokenizer(download(target.checkpoint, weights=False), settings)
    workload.check(tokenizer, target.max_context)
    jobs = [job for wave in workload.waves(tokenizer) for job in wave]
    return Simulation(record(settings, jobs, workload.max_tokens, progress), costs)


def record(settings: Settings, jobs: Sequence[Job], max_tokens: int, progress: Progress) -> tuple[Recording, ...]:
    """What the pair does for each job. Only its prompt, its temperature and its seed count."""
    target, *draft = fetch_models(settings, lambda text, _: progress(text))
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


def _blank(job: Job, tokenizer: Tokenizer) -> Recording:
    """With the prompt and the sampling that the server will make of this job."""
    temperature = float(np.float32(job.temperature))  # as its tensor holds it
    return Recording(tokenizer.encode_prompt(job.prompt), Sampling.from_request(temperature, seed=job.seed), ())
