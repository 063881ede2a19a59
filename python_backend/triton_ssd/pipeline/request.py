"""What goes into the pipeline, and what comes out."""

from dataclasses import dataclass, field
from enum import StrEnum

from triton_ssd.errors import RequestError
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import MAX_LOOKAHEAD, Logprobs, Mode, Tokens


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Tokens
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    mode: Mode | None = None  # None: the server's
    lookahead: int | None = None
    ignore_eos: bool = False
    stream: bool = False
    stop_words: tuple[str, ...] = ()
    stop_tokens: Tokens = ()
    min_tokens: int = 0
    echo: str = ""  # put before the answer's text
    label: str = ""  # the client's name for the request, for the log. It need not be unique.

    def __post_init__(self) -> None:
        # Preprocessing checks these too, but any client can call the orchestrator without it.
        if self.max_tokens < 1 or not 1 <= (self.lookahead or 1) <= MAX_LOOKAHEAD:
            raise RequestError(f"max_tokens must be at least 1, and lookahead from 1 to {MAX_LOOKAHEAD}")


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"


@dataclass(slots=True)
class Stats:
    rounds: int = 0  # the first is the prefill
    drafted: int = 0
    accepted: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    bubble_ratio: float = 0.0  # the share of decode time with no target call in flight
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    queue_seconds: float = 0.0
    cached_tokens: int = 0  # of the prompt


@dataclass(frozen=True, slots=True)
class Chunk:
    """What is new in an answer. The last chunk has the finish reason and the stats."""

    text: str
    tokens: Tokens
    prompt_length: int
    finish_reason: FinishReason | None = None
    stats: Stats | None = None
    logprobs: tuple[Logprobs, ...] = ()  # one for each token, if the request asks
