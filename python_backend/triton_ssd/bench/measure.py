"""The measuring loop. Contenders take turns on every wave of jobs, so a machine that slows down slows them all."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import product

from triton_ssd.bench.contenders import Contender, Job, Label, Progress, Run, new_salt
from triton_ssd.speculation.config import Mode

_WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Wave:
    """Jobs that start together, and what each contender made of them."""

    repeat: int
    jobs: Sequence[Job]
    runs: dict[Label, list[Run]]


def warm_up(contenders: Sequence[Contender], waves: Sequence[Sequence[Job]], progress: Progress) -> None:
    """Also shows at once if a contender refuses its settings."""
    salt, firsts = new_salt(), {jobs[0].temperature: jobs[0] for jobs in reversed(waves)}
    for contender in contenders:
        progress(f"warming up {contender.label.name}")
        for job in firsts.values():
            contender.run(replace(job, max_tokens=min(job.max_tokens, _WARM_UP_TOKENS), salt=salt))


def measure(
    contenders: Sequence[Contender],
    waves: Sequence[Sequence[Job]],
    repeats: int,
    progress: Progress,
    reuse_prompts: bool = False,
) -> Iterator[Wave]:
    """With `reuse_prompts`, a wave's prompts are read once, off the clock, for contenders that share one server."""
    for turn, (repeat, jobs) in enumerate(product(range(repeats), waves)):
        present = [each for each in contenders if each.concurrent or len(jobs) == 1]
        asked = read_beforehand(present, jobs) if reuse_prompts else jobs
        runs = {}
        # Each repeat of a wave has another one go first.
        for contender in _rotated(present, turn % len(waves) + repeat):
            progress(f"{turn + 1} of {repeats * len(waves)}: {contender.label.name}")
            runs[contender.label] = _together(contender, asked)
        yield Wave(repeat, jobs, {each.label: runs[each.label] for each in present})


def read_beforehand(contenders: Sequence[Contender], jobs: Sequence[Job]) -> list[Job]:
    """The same jobs, with a salt under which the server has their prompts: in the draft too, if anyone uses it."""
    drafting = (each for each in contenders if each.label.mode in (Mode.SD, Mode.SSD))
    reader, salt = next(drafting, contenders[-1]), new_salt()
    for job in jobs:
        reader.run(replace(job, max_tokens=min(job.max_tokens, _WARM_UP_TOKENS), salt=salt))
    return [replace(job, salt=salt) for job in jobs]


def _together(contender: Contender, jobs: Sequence[Job]) -> list[Run]:
    if len(jobs) == 1:
        return [contender.run(jobs[0])]
    threads = ThreadPoolExecutor(len(jobs))
    try:
        return list(threads.map(contender.run, jobs))
    finally:
        threads.shutdown(wait=False)  # Ctrl-C waits for no answer.


def _rotated(contenders: list[Contender], steps: int) -> list[Contender]:
    first = steps % len(contenders)
    return contenders[first:] + contenders[:first]
