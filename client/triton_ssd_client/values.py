"""What callers pass in and get back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NotRequired, Self, TypedDict

from triton_ssd_client.schema import Figures


class Message(TypedDict):
    role: str
    content: str
    name: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[Sequence[Mapping[str, Any]]]
    tool_call_id: NotRequired[str]
    prefix: NotRequired[bool]  # on a last message of the assistant's, which the answer then continues


Prompt = str | Sequence[Message] | Sequence[int]  # plain text, a chat for the model's template, or token ids


@dataclass(frozen=True)
class Event:
    """A call to the draft or the target, or a lookup in the speculation cache."""

    lane: str  # "draft", "target" or "cache"
    name: str
    start: float  # in seconds since the request arrived
    end: float | None  # None for a lookup, and for a call that was unanswered when the request ended
    details: Mapping[str, float]


@dataclass(frozen=True)
class Stats(Figures):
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
    logprob: float | None  # None for a prompt's first token
    top_logprobs: tuple["Logprob", ...] = ()  # beside a picked token: the likeliest ones at its position


@dataclass(frozen=True)
class Text:
    type: Literal["thought", "content"]
    text: str


@dataclass(frozen=True)
class Call:
    """A call of a tool or, from `stream`, a piece of one."""

    index: int
    name: str
    arguments: str  # as JSON
    complete: bool  # The model has closed it. Of its pieces, only the last says so.


Part = Text | Call


@dataclass(frozen=True)
class Completion:
    """A whole answer or, from `stream`, what is new in it. The last piece has the finish reason and the stats."""

    text: str
    token_ids: tuple[int, ...]
    prompt_tokens: int
    finish_reason: str | None
    stats: Stats | None
    logprobs: tuple[Logprob, ...] = ()  # one for each token, if they were asked for
    prompt_ids: tuple[int, ...] = ()  # in the first piece, if they or their logprobs were asked for
    prompt_logprobs: tuple[Logprob, ...] = ()
    parts: tuple[Part, ...] = ()  # of the text, in their order, if they were asked for

    @property
    def thought(self) -> str:
        return self._text_of("thought")

    @property
    def content(self) -> str:
        return self._text_of("content")

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(part for part in self.parts if isinstance(part, Call))

    @classmethod
    def join(cls, pieces: Iterable[Self]) -> Self:
        pieces = list(pieces)
        return replace(
            pieces[-1],
            text="".join(piece.text for piece in pieces),
            token_ids=tuple(token for piece in pieces for token in piece.token_ids),
            logprobs=tuple(entry for piece in pieces for entry in piece.logprobs),
            prompt_ids=tuple(token for piece in pieces for token in piece.prompt_ids),
            prompt_logprobs=tuple(entry for piece in pieces for entry in piece.prompt_logprobs),
            parts=_joined(part for piece in pieces for part in piece.parts),
        )

    def _text_of(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text) and part.type == kind)


def _joined(pieces: Iterable[Part]) -> tuple[Part, ...]:
    runs = groupby(pieces, lambda piece: piece.index if isinstance(piece, Call) else piece.type)
    return tuple(_whole(list(run)) for _, run in runs)


def _whole(pieces: list[Part]) -> Part:
    text = "".join(piece.arguments if isinstance(piece, Call) else piece.text for piece in pieces)
    last = pieces[-1]
    return replace(last, arguments=text) if isinstance(last, Call) else replace(last, text=text)
