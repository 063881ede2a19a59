"""Whatever can be timed: one of the server's modes, or a peer. All are timed alike, by when their tokens arrive."""

import json
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from triton_ssd_client import Client, Options, Prompt, Stats

Progress = Callable[[str], None]
Value = str | int | float


@dataclass(frozen=True)
class Job:
    """One request, which is the same for every contender."""

    prompt: Prompt
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy; any other samples from the whole vocabulary
    seed: int = 0  # the prompt's number
    task: str = ""
    salt: str = ""  # Only jobs with the same one share KV. Without one, the whole prompt is read afresh.
    ignore_eos: bool = False
    schema: str = ""  # that the answer must follow, as JSON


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

    def add(self, tokens: Sequence[int]) -> None:
        self.arrivals += [time.perf_counter()] * len(tokens)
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
    mode: str  # or a peer's name
    lookahead: int | None = None
    overrides: tuple[tuple[str, Value], ...] = ()
    dtype: str = ""  # the target's, and after a + the draft's if it differs
    is_exact: bool = False  # Every mode promises the same text, with no exception for near-ties.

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
        """At least one token, or else a ClientError."""


@dataclass(frozen=True)
class ServerContender:
    client: Client
    label: Label
    concurrent: bool = True

    def run(self, job: Job) -> Run:
        options, run = self.options(job), Run()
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
            "cache_salt": job.salt or new_salt(),
            "mode": self.label.mode,
            "num_draft_tokens": self.label.lookahead,
            "speculation": dict(self.label.overrides) or None,
        }


def new_salt() -> str:
    return secrets.token_hex(8)
