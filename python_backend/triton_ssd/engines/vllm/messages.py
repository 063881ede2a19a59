"""What crosses between a session and its child process. The child answers any message but a `Step`, or exits."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from triton_ssd.engines.external.link import Job, Orders
from triton_ssd.speculation.messages import PromptLogprobs


class Start(NamedTuple):
    arguments: dict[str, Any]  # of vLLM's `EngineArgs`
    link_folder: str
    tokenizer_file: Path | None
    prefill_chunk: int


class Loaded(NamedTuple):
    vocab_size: int
    kv_tokens: int


class Step(NamedTuple):
    jobs: dict[int, Job]  # the new ones, by tag
    corrupted: set[int]  # the closed tags whose KV may hold a NaN
    orders: Orders
    wants_scores: bool = False

    def plain(self) -> tuple[Any, ...]:
        return self.jobs, self.corrupted, tuple(self.orders), self.wants_scores

    @classmethod
    def of(cls, plain: tuple[Any, ...]) -> Self:
        jobs, corrupted, orders, wants_scores = plain
        return cls(jobs, corrupted, Orders(*orders), wants_scores)


class Stepped(NamedTuple):
    """The child sends this only after a step that `wants_scores`, or in which no request could run.

    The tokens come over the link, while vLLM is still putting the step away.
    """

    scores: dict[int, PromptLogprobs]  # of the prompts that it finished


class Inspect(NamedTuple):
    """`doctor` sends this and `Configure` in the place of `Start`."""


class Installed(NamedTuple):
    vllm: str
    torch: str
    cuda: str | None  # the version that torch is built for
    drivers_cuda: tuple[int, int] | None  # the latest that the driver supports
    gpus: int  # how many vLLM can use


class Configure(NamedTuple):
    """The answer is the name of the class that would run the model."""

    arguments: dict[str, Any]
