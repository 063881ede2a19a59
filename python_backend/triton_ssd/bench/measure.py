"""The measuring loop, and what it times: one of the server's modes, or a peer.

- Every contender is warmed up, and then timed at the client, by when its tokens arrive. An end token counts.
- Contenders take turns on every wave of jobs, in rotating order, so a machine that slows down slows them all.
- A wave has one job for each client. They start together, each with a prompt of its own.
- Every request has a new cache salt, so its first token is cold and it can look up no earlier answer. Requests that
  share a salt, in order to reuse a prompt's KV, turn that lookup off.
- A job samples from the whole vocabulary, with its prompt's number as the seed.

`results.py` turns the arrival times into figures.
"""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Protocol, Self

from triton_ssd.speculation.config import Mode
from triton_ssd_client import Client, Message, Options, Stats

Progress = Callable[[str], None]
Value = str | int | float
_WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Job:
    """One request, which is the same for every contender."""

    prompt: str | Sequence[Message]
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy; any other samples from the whole vocabulary
    seed: int = 0  # the prompt's number
    task: str = ""
    salt: str = ""  # Only jobs with the same one share KV. Without one, the whole prompt is prefilled.
    ignore_eos: bool = False
    schema: str = ""  # that the answer must follow, as JSON
    tools: str = ""  # that it may call, as JSON


@dataclass
class Run:
    """One answer. Its clock starts when it is made."""

    started: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)  # when each token came
    tokens: list[int] = field(default_factory=list)  # empty if the contender gives only text
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    stats: Stats | None = None
    clock: Callable[[], float] = field(default=time.perf_counter, repr=False, compare=False)

    def add(self, tokens: Sequence[int]) -> None:
        self.arrivals += [self.clock()] * len(tokens)
        self.tokens += tokens

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.started

    def says_the_same(self, other: Self) -> bool:
        if self.tokens and other.tokens:
            return self.tokens == other.tokens
        return self.text.strip() == other.text.strip()  # Chat endpoints trim an answer.


@dataclass(frozen=True)
class Label:
    """Names a contender."""

    mode: str  # or a peer's name
    lookahead: int | None = None
    overrides: tuple[tuple[str, Value], ...] = ()
    dtype: str = ""  # the target's, and after a + the draft's if it differs
    is_exact: bool = False  # whether the engine promises the same text in every mode, even at near-ties
    gpus: int | None = None  # how many it computes on, or None if it has none or that is unknown

    @property
    def name(self) -> str:
        lookahead = [f"K={self.lookahead}"] if self.lookahead else []
        return " ".join([self.mode, *lookahead, *(f"{name}={value}" for name, value in self.overrides)])


class Contender(Protocol):
    @property
    def label(self) -> Label: ...

    @property
    def concurrent(self) -> bool:
        """Whether several threads may call `run` at once."""

    def run(self, job: Job) -> Run:
        """Gives at least one token, or raises a ClientError."""


@dataclass(frozen=True)
class ServerContender:
    client: Client
    label: Label
    concurrent: bool = True
    clock: Callable[[], float] = time.perf_counter  # A simulated server has its own.

    def run(self, job: Job) -> Run:
        options = self.options(job)
        run = Run(self.clock(), clock=self.clock)
        for piece in self.client.stream(job.prompt, **options):
            run.add(piece.token_ids)
            run.text += piece.text
            run.stats, run.prompt_tokens = piece.stats, piece.prompt_tokens
        run.cached_tokens = run.stats.cached_tokens if run.stats else 0
        return run

    def options(self, job: Job) -> Options:
        return {
            "max_tokens": job.max_tokens,
            "ignore_eos": job.ignore_eos,
            "temperature": job.temperature,
            "seed": job.seed,
            "guided_decoding_guide": json.loads(job.schema or "null"),
            "tools": json.loads(job.tools or "null"),
            "cache_salt": job.salt or new_salt(),
            "lookup_answers": False if job.salt else None,
            "mode": self.label.mode,
            "num_draft_tokens": self.label.lookahead,
            "speculation": dict(self.label.overrides) or None,
        }


def new_salt() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class Wave:
    """Jobs that start together, and each contender's answers to them."""

    repeat: int
    jobs: Sequence[Job]
    runs: dict[Label, list[Run]]


def warm_up(contenders: Sequence[Contender], waves: Sequence[Sequence[Job]], progress: Progress) -> None:
    """Runs the first job of each temperature. A contender that refuses its settings then fails at once."""
    salt = new_salt()
    firsts = {jobs[0].temperature: jobs[0] for jobs in reversed(waves)}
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
    """With `reuse_prompts`, a wave's prompts are prefilled once, untimed, for contenders that share one server."""
    for turn, (repeat, jobs) in enumerate(product(range(repeats), waves)):
        present = [each for each in contenders if each.concurrent or len(jobs) == 1]
        asked = prefill_beforehand(present, jobs) if reuse_prompts else jobs
        runs = {}
        first = (turn % len(waves) + repeat) % len(present)  # It changes with the wave, and with the repeat.
        for contender in present[first:] + present[:first]:
            progress(f"{turn + 1} of {repeats * len(waves)}: {contender.label.name}")
            runs[contender.label] = _together(contender, asked)
        yield Wave(repeat, jobs, {each.label: runs[each.label] for each in present})


def prefill_beforehand(contenders: Sequence[Contender], jobs: Sequence[Job]) -> list[Job]:
    """The same jobs, with a salt under which the server has their prompts: in the draft too, if anyone uses it."""
    drafting = (each for each in contenders if each.label.mode in (Mode.SD, Mode.SSD))
    contender = next(drafting, contenders[-1])
    salt = new_salt()
    for job in jobs:
        contender.run(replace(job, max_tokens=min(job.max_tokens, _WARM_UP_TOKENS), salt=salt))
    return [replace(job, salt=salt) for job in jobs]


def _together(contender: Contender, jobs: Sequence[Job]) -> list[Run]:
    if len(jobs) == 1:
        return [contender.run(jobs[0])]
    threads = ThreadPoolExecutor(len(jobs))
    try:
        return list(threads.map(contender.run, jobs))
    finally:
        threads.shutdown(wait=False)  # Ctrl-C waits for no answer.
