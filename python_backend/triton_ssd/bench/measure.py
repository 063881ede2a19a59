"""Times contenders on the same prompts. All are timed alike: from outside, by when their tokens arrive."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from triton_ssd_client import Client, Prompt, Stats

Progress = Callable[[str], None]

_WARM_UP_TOKENS = 4


@dataclass
class Run:
    """One answer. Decoding is what comes after the first tokens, so it leaves prefill out."""

    started: float = field(default_factory=time.perf_counter)
    tokens: list[int] = field(default_factory=list)
    first_token_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    stats: Stats | None = None
    text: str = ""
    prompt_tokens: int = 0
    arrivals: list[float] = field(default_factory=list)  # when each token came

    def add(self, tokens: Sequence[int]) -> None:
        now = time.perf_counter()
        elapsed = now - self.started
        if self.tokens:
            self.decode_tokens += len(tokens)
            self.decode_seconds = elapsed - self.first_token_seconds
        else:
            self.first_token_seconds = elapsed
        self.tokens += tokens
        self.arrivals += [now] * len(tokens)


@dataclass(frozen=True)
class Row:
    """Of results. Rates pool all runs: total over total, not a mean of ratios. None: nothing was counted."""

    mode: str
    lookahead: int | None


class Contender(Protocol):
    mode: str
    lookahead: int | None
    dtype: str

    def run(self, prompt: Prompt, max_tokens: int) -> Run: ...


@dataclass
class ServerContender:
    client: Client
    mode: str
    lookahead: int | None
    dtype: str

    def run(self, prompt: Prompt, max_tokens: int, salt: str = "", ignore_eos: bool = False) -> Run:
        """Only runs with the same `salt` share KV. Without one, the server reads the whole prompt afresh."""
        run = Run()
        for piece in self.client.stream(
            prompt,
            max_tokens=max_tokens,
            ignore_eos=ignore_eos,
            mode=self.mode,
            num_draft_tokens=self.lookahead,
            cache_salt=salt or new_salt(),
        ):
            run.add(piece.token_ids)
            run.text += piece.text
            run.stats, run.prompt_tokens = piece.stats, piece.prompt_tokens
        return run


def new_salt() -> str:
    return secrets.token_hex(8)


def total(records: Iterable[object], name: str) -> float:
    return float(sum(getattr(record, name) for record in records))


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def hit_rate(runs: Iterable[Run]) -> float | None:
    stats = [run.stats for run in runs if run.stats]
    return ratio(total(stats, "cache_hits"), total(stats, "cache_hits") + total(stats, "cache_misses"))


def measure(
    contenders: Sequence[Contender], prompts: Sequence[Prompt], max_tokens: int, progress: Progress
) -> list[list[Run]]:
    """Each contender's runs. They take turns on every prompt, so a machine that slows down slows them all."""
    for contender in contenders:
        progress(f"warming up {contender.mode}")
        contender.run("Hello, my name is", _WARM_UP_TOKENS)
    runs: list[list[Run]] = [[] for _ in contenders]
    for number, prompt in enumerate(prompts):
        for index in _rotated(len(contenders), number):
            progress(f"prompt {number + 1} of {len(prompts)}: {contenders[index].mode}")
            runs[index].append(contenders[index].run(prompt, max_tokens))
    return runs


def _rotated(count: int, start: int) -> Iterator[int]:
    return ((start + step) % count for step in range(count))
