"""Records what the real pair does on some prompts, for `engines/replay.py`. Recordings are kept on disk.

Texts and candidates are kept apart, so another draft does not make the target write its texts again.
"""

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
from platformdirs import user_cache_path

from triton_ssd.bench.contenders import Progress
from triton_ssd.engines.interface import DraftEngine, Engine, TargetEngine
from triton_ssd.engines.native.cpu.features import instruction_sets
from triton_ssd.engines.plan import EnginePlan
from triton_ssd.engines.replay import Take
from triton_ssd.errors import GenerationError, StartupError
from triton_ssd.sampling.acceptance import CHILDREN, LEAST_RIVAL, Candidates
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.growth import expand_once
from triton_ssd.speculation.messages import Outcome, Tokens

logger = logging.getLogger(__name__)

Part = TypeVar("Part")
EngineT = TypeVar("EngineT", bound=Engine)

_FORMAT = 2
_BATCH = 32


def record_texts(
    plan: EnginePlan, takes: Sequence[Take], max_tokens: int, end_tokens: frozenset[int], progress: Progress
) -> list[Take]:
    """Give each take the target's text, up to and with an end token."""
    from triton_ssd.engines.loading import load_target

    def write(engine: TargetEngine, batch: list[Take]) -> list[Tokens]:
        return _write(engine, batch, max_tokens, plan.max_context, end_tokens)

    files = [_file(plan, take, max_tokens, sorted(end_tokens)) for take in takes]
    missing = {file: take for file, take in zip(files, takes, strict=True) if _read(file, Tokens) is None}
    texts = _record(plan, load_target, write, missing, max_tokens, lambda done: progress(f"the target's text {done}"))
    return [replace(take, text=texts.get(file) or _read(file, Tokens)) for file, take in zip(files, takes, strict=True)]


def record_candidates(plan: EnginePlan, takes: Sequence[Take], progress: Progress) -> list[Take]:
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
    run: Callable[[EngineT, list[Take]], Sequence[Part]],
    missing: dict[Path, Take],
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
    engine: TargetEngine, takes: list[Take], max_tokens: int, context: int, ends: frozenset[int]
) -> list[Tokens]:
    limits = {str(index): min(max_tokens, context - len(take.prompt)) for index, take in enumerate(takes)}
    texts: dict[str, list[int]] = {sequence: [] for sequence in limits}
    for (sequence, limit), take in zip(limits.items(), takes, strict=True):
        engine.open(sequence, take.prompt, take.sampling, len(take.prompt) + limit)
    while limits:
        for sequence, result in engine.verify(dict.fromkeys(limits, ()), borrow=True).items():
            if isinstance(result, GenerationError):
                raise result
            if isinstance(result, Outcome):
                texts[sequence] += result.tokens
                if result.bonus in ends or len(texts[sequence]) == limits[sequence]:
                    engine.close(sequence)
                    del limits[sequence]
    return [tuple(text) for text in texts.values()]


def _follow(engine: DraftEngine, takes: list[Take]) -> list[tuple[Candidates, ...]]:
    """One step at each position of the texts."""
    by_id = {str(index): take for index, take in enumerate(takes)}
    candidates: dict[str, list[Candidates]] = {sequence: [] for sequence in by_id}
    for sequence, take in by_id.items():
        engine.open(sequence, take.prompt, take.sampling, len(take.prompt) + len(take.text))
    for position in range(max(len(take.text) for take in takes)):
        truth = {sequence: take.text[position] for sequence, take in by_id.items() if position < len(take.text)}
        grown = engine.grow(expand_once(dict.fromkeys(truth, ((),))), borrow=True, stopped=lambda: False)
        for sequence, token in truth.items():
            root = grown.expansions.get(sequence, {}).get(())
            candidates[sequence].append(root.candidates if root else {})
            engine.extend(sequence, (token,))
    for sequence in by_id:
        engine.close(sequence)
    return [tuple(each) for each in candidates.values()]


def _file(plan: EnginePlan, take: Take, *more: object) -> Path:
    """Its name covers all that its contents depend on."""
    checkpoint, defaults = plan.checkpoint, asdict(Sampling())
    files = [file.resolve() for file in (checkpoint.folder / "config.json", *checkpoint.weight_files)]
    model = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    device = f"{len(plan.placement.gpus)} GPUs" if plan.placement.gpus else instruction_sets()
    engine = plan.engine, plan.dtype, plan.options, plan.max_context, device, version("triton-ssd")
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
            (staged := Path(staging, file.name)).write_bytes(msgspec.msgpack.encode(part))
            staged.replace(file)
    except OSError as error:
        logger.warning("cannot keep a recording, so the next run makes it again: %s", error)
