"""What goes into the pipeline, and what comes out."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from triton_ssd.errors import RequestError
from triton_ssd.pipeline.parts import PublicPart
from triton_ssd.pipeline.telemetry.timeline import Event
from triton_ssd.ranges import NATURAL, POSITIVE, Range
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.config import LOOKAHEAD_RANGE, Mode, SpeculationConfig
from triton_ssd.speculation.messages import Logprobs, PromptLogprobs
from triton_ssd.speculation.paths import Tokens
from triton_ssd.text.chat.formats.layout import Layout

DEFAULT_MAX_TOKENS = 512
MAX_STOP_WORDS = 64
MAX_STOP_WORD_CHARS = 1024
MAX_STOP_TOKENS = 1024
MAX_BAD_WORDS = 2048  # as token sequences, of which one word may need several
MAX_BAD_WORD_TOKENS = 128
MAX_BIASED_TOKENS = 4096
MAX_ALLOWED_TOKENS = 8192
MAX_SCORES = 2**20  # the logprobs of a prompt, with those of the likeliest tokens
MAX_UNSPLIT_SCORES = 2**18  # in one response. Each takes about 90 bytes there.
MAX_ECHO_CHARS = 2**22
MAX_LABEL_CHARS = 256
MAX_PROMPT_TOKENS = 2**21  # the longest context that a server may have

_SMALL_SCORES = 1024  # A chunk with no more logprobs than this is quick to convert.
_IDS_PER_SCORE = 32  # A token's id costs much less to convert than a logprob with its spelling.


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Tokens
    max_tokens: int | None = None  # None: the default, or as many as fit. MAX_INT: as many as fit.
    sampling: Sampling = field(default_factory=Sampling)
    mode: Mode | None = None  # None: the server's
    lookahead: int | None = None
    speculation: SpeculationConfig = field(default_factory=SpeculationConfig)  # the controls other than these two
    prediction: Tokens = ()  # what much of the answer is expected to be
    lookup_answers: bool = True  # whether it looks up earlier answers, and later requests look up its own
    ignore_eos: bool = False
    stream: bool = False
    stop_words: tuple[str, ...] = ()
    special_in_stop_words: tuple[tuple[int, str], ...] = ()  # tokens that add no text, with their spellings
    stop_tokens: Tokens = ()  # further end tokens
    content_stop_tokens: Tokens = ()  # These count only where stop words do, and are plain text elsewhere.
    keeps_stop: bool = False  # whether the text has the stop string or the token that ends it
    schema_to_check: str = ""  # JSON. A finished answer that breaks it ends in an error.
    layout: Layout = field(default_factory=Layout)
    min_tokens: int = 0
    echo: str = ""  # put before the answer's text
    label: str = ""  # the client's name for the request, for the log. It need not be unique.
    timeline: bool = False  # whether its stats are to have one
    fairness_key: str = ""  # Requests with the same one, such as the choices of an answer, share one client's turns.
    tenant: str = ""  # Tenants share the batch equally. The orchestrator sets it from the front door's ticket.
    priority: int = 0  # Within a tenant, the lower goes first.
    with_special_tokens: bool = False  # in the text
    return_prompt: bool = False  # whether its first chunk is to have the prompt's tokens
    return_parts: bool = False
    return_admission: bool = False  # whether a chunk is to say that it is in the queue
    splits_scores: bool = False  # whether its prompt's logprobs may come in several responses

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.prompt_logprobs is not None

    @property
    def runs_no_model(self) -> bool:
        return self.max_tokens == 0 and not self.scores_prompt

    def __post_init__(self) -> None:
        """Any client can call the orchestrator without preprocessing, so a request checks its own limits."""
        NATURAL.check("max_tokens", self.max_tokens)
        NATURAL.check("min_tokens", self.min_tokens)
        LOOKAHEAD_RANGE.check("lookahead", self.lookahead)
        self._check_sizes()
        processors = self.sampling.processors
        biased = [token for token, _ in processors.logit_bias]
        named = self.stop_tokens, biased, processors.allowed_tokens, *processors.bad_words
        for tokens in (self.prompt, self.prediction, *named):
            NATURAL.check("a token id", min(tokens, default=0), max(tokens, default=0))
        if self.scores_prompt:
            self._check_scores()

    def _check_sizes(self) -> None:
        processors = self.sampling.processors
        stop_tokens = self.stop_tokens, self.content_stop_tokens, self.special_in_stop_words
        Range(0, 2 * MAX_STOP_WORDS).check("the number of stop_words", len(self.stop_words))  # with the target's own
        Range(1, MAX_STOP_WORD_CHARS).check("the length of each of stop_words", *map(len, self.stop_words))
        Range(0, MAX_STOP_TOKENS).check("the number of stop tokens", *map(len, stop_tokens))
        POSITIVE.check("the length of a special token", *(len(text) for _, text in self.special_in_stop_words))
        Range(0, MAX_BAD_WORDS).check("the number of bad_words", len(processors.bad_words))
        Range(1, MAX_BAD_WORD_TOKENS).check("the tokens in each of bad_words", *map(len, processors.bad_words))
        Range(0, MAX_BIASED_TOKENS).check("the number of tokens in logit_bias", len(processors.logit_bias))
        Range(0, MAX_ALLOWED_TOKENS).check("the number of allowed tokens", len(processors.allowed_tokens))
        Range(0, MAX_PROMPT_TOKENS).check("the length of prediction", len(self.prediction))
        Range(0, MAX_ECHO_CHARS).check("the length of echo", len(self.echo))
        Range(0, MAX_LABEL_CHARS).check("the length of label", len(self.label))

    def _check_scores(self) -> None:
        scores = len(self.prompt) * (1 + (self.sampling.prompt_logprobs or 0))
        found = f"return_prompt_log_probs: with the likeliest tokens, the prompt has {scores} logprobs"
        if scores > MAX_SCORES:
            raise RequestError(f"{found}; allowed are {MAX_SCORES}")
        if scores > MAX_UNSPLIT_SCORES and not self.splits_scores:
            raise RequestError(f"{found}; allowed are {MAX_UNSPLIT_SCORES} without split_prompt_log_probs")


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"


def _stat(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(slots=True)
class Stats:
    """The public `stats`. The client's copy and the manual's table come from here."""

    rounds: int = _stat(0, "The target's passes that gave tokens. The whole prefill counts as one.")
    drafted: int = _stat(0, "The tokens along the deepest path of each proposal.")
    accepted: int = _stat(0, "The drafted tokens that the target accepted. Over `drafted`, it is the acceptance rate.")
    cache_hits: int = _stat(0, "In `ssd`, the outcomes that the draft had predicted. The prefill's does not count.")
    cache_misses: int = _stat(0, "The other outcomes. The hit rate is the hits over both.")
    bubble_ratio: float = _stat(0.0, "The share of the decode time in which the target was idle.")
    prefill_seconds: float = _stat(0.0, "From leaving the queue to the first token.")
    decode_seconds: float = _stat(0.0, "From the first token to the last.")
    queue_seconds: float = _stat(0.0, "The wait for a place in the batch.")
    cached_tokens: int = _stat(0, "The prompt's tokens whose KV an earlier request had left.")
    preemptions: int = _stat(0, "How often the request gave up its place to another, and went on later.")
    overhead_seconds: float = _stat(0.0, "The part of `decode_seconds` outside the models' passes.")
    choice: str = _stat("", "What `auto` chose for the last round, and why. It is not for parsing.")
    stop_word: str = _stat("", "The one of `stop_words` that ended the answer, if one did.")
    reasoning_tokens: int = _stat(0, "The tokens between the markers of the thought, if the request allows one.")
    timeline: tuple[Event, ...] = _stat((), "The request's calls to both models, if it asks.")


@dataclass(frozen=True, slots=True)
class Chunk:
    """What is new in an answer. The last chunk has the finish reason and the stats."""

    text: str
    tokens: Tokens
    prompt_length: int
    finish_reason: FinishReason | None = None
    stats: Stats | None = None
    logprobs: tuple[Logprobs, ...] = ()  # one for each token, if the request asks
    prompt: Tokens = ()  # in the first chunk, if the request asks for them or for their logprobs
    prompt_logprobs: PromptLogprobs | None = None  # for all of them but the first
    spellings: dict[int, bytes] = field(default_factory=dict)  # of the tokens in `logprobs`; the backend adds them
    admission: bool = False  # It says only that the request is valid and in the queue.
    parts: tuple[PublicPart, ...] | None = None  # of `text`, if the request asks

    @property
    def is_large(self) -> bool:
        """Whether converting it would hold up the chunks of other requests for more than a few milliseconds."""
        scores = sum(1 + len(entry.top) for entry in self.logprobs)
        if self.prompt_logprobs:
            scores += len(self.prompt_logprobs) * (1 + self.prompt_logprobs.top)
        return scores + (len(self.prompt) + len(self.tokens)) // _IDS_PER_SCORE > _SMALL_SCORES

    @property
    def empty(self) -> bool:
        """Whether it is only a keep-alive."""
        return not (self.tokens or self.finish_reason or self.admission)
