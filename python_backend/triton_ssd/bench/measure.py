"""Times contenders on the same prompts. All are timed alike: from outside, by when their tokens arrive."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from triton_ssd_client import Client, Prompt, Stats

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

    def add(self, tokens: Sequence[int]) -> None:
        elapsed = time.perf_counter() - self.started
        if self.tokens:
            self.decode_tokens += len(tokens)
            self.decode_seconds = elapsed - self.first_token_seconds
        else:
            self.first_token_seconds = elapsed
        self.tokens += tokens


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

    def run(self, prompt: Prompt, max_tokens: int) -> Run:
        run = Run()
        for piece in self.client.stream(prompt, max_tokens=max_tokens, mode=self.mode, num_draft_tokens=self.lookahead):
            run.add(piece.token_ids)
            run.stats = piece.stats
        return run


def measure(
    contenders: Sequence[Contender], prompts: Sequence[Prompt], max_tokens: int, progress: Callable[[str], None]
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
