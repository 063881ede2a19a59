"""What callers pass in and get back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NotRequired, Self, TypedDict


class Message(TypedDict):
    role: str
    content: str
    name: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[Sequence[Mapping[str, Any]]]
    tool_call_id: NotRequired[str]
    prefix: NotRequired[bool]  # on a last message of the assistant's, which the answer then continues


Prompt = str | Sequence[Message]  # plain text, or a chat for the model's template


class Options(TypedDict, total=False):
    """The public model's inputs. Whatever is left out, or None, gets the server's default."""

    add_special_tokens: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None  # in OpenAI's format
    tool_choice: str | None  # "auto", "none" or "required"
    forced_tool: str | None
    parallel_tool_calls: bool | None
    allow_reasoning: bool | None
    guided_decoding_guide_type: str | None  # "json" or "json_schema"
    guided_decoding_guide: Mapping[str, Any] | None  # a JSON schema
    guided_decoding_strict: bool | None
    max_tokens: int | None
    min_tokens: int | None
    ignore_eos: bool | None
    stop_words: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    bad_words: str | Sequence[str] | None
    logit_bias: Mapping[int, float] | None  # by token id
    embedding_bias_words: Sequence[str] | None
    embedding_bias_weights: Sequence[float] | None
    return_log_probs: bool | None
    top_logprobs: int | None
    return_timeline: bool | None
    exclude_input_in_output: bool | None
    cache_salt: str | None
    mode: str | None  # "auto", "ar", "sd" or "ssd"
    num_draft_tokens: int | None
    speculation: Mapping[str, object] | None  # proposal, confidence, branches, spread, fallback, long_match


@dataclass(frozen=True)
class Event:
    """A call to the draft or the target, or a lookup in the speculation cache."""

    lane: str  # "draft", "target" or "cache"
    name: str
    start: float  # in seconds since the request arrived
    end: float | None  # None for a lookup, and for a call that was unanswered when the request ended
    details: Mapping[str, float]


@dataclass(frozen=True)
class Stats:
    rounds: int
    drafted: int
    accepted: int
    cache_hits: int
    cache_misses: int
    bubble_ratio: float
    prefill_seconds: float
    decode_seconds: float
    queue_seconds: float = 0.0
    cached_tokens: int = 0
    preemptions: int = 0
    overhead_seconds: float = 0.0
    choice: str = ""  # in `auto` mode: what was chosen for the last round, and why
    timeline: tuple[Event, ...] = ()  # if it was asked for

    @property
    def acceptance_rate(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None

    @property
    def hit_rate(self) -> float | None:
        lookups = self.cache_hits + self.cache_misses
        return self.cache_hits / lookups if lookups else None


@dataclass(frozen=True)
class Logprob:
    """A token, and the target's log-probability for it before any sampling setting."""

    id: int
    token: str  # with U+FFFD for part of a character
    bytes: bytes
    logprob: float
    top_logprobs: tuple["Logprob", ...] = ()  # beside a picked token: the likeliest ones at its position


@dataclass(frozen=True)
class Completion:
    """A whole answer or, from `stream`, what is new in it. The last piece has the finish reason and the stats."""

    text: str
    token_ids: tuple[int, ...]
    prompt_tokens: int
    finish_reason: str | None
    stats: Stats | None
    logprobs: tuple[Logprob, ...] = ()  # one for each token, if they were asked for

    @classmethod
    def join(cls, pieces: Iterable[Self]) -> Self:
        pieces = list(pieces)
        return replace(
            pieces[-1],
            text="".join(piece.text for piece in pieces),
            token_ids=tuple(token for piece in pieces for token in piece.token_ids),
            logprobs=tuple(entry for piece in pieces for entry in piece.logprobs),
        )
