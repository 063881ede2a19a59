"""One choice of an answer in OpenAI's shapes. Its pieces are either all `streamed`, or all kept for the `whole`."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

import msgspec

from triton_ssd.serve.gateway.completions.offsets import Offsets
from triton_ssd.serve.gateway.shapes import Json
from triton_ssd.text.answer_parser import AnswerParser, CallPart
from triton_ssd_client import Completion, Logprob

_NEVER = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice(Protocol):
    def opening(self) -> Json | None:
        """What a stream starts with."""

    def idle(self) -> Json:
        """With nothing new, to break a silence."""

    def streamed(self, piece: Completion) -> Json | None:
        """None if all of the piece is held back."""

    def keep(self, piece: Completion) -> None:
        """Its logprobs are converted now. All at the end, they would hold up every port for seconds."""

    def whole(self, finish_reason: str) -> Json: ...


@dataclass(frozen=True)
class Listing:
    """How a request wants logprobs listed."""

    top: int  # how many of the likeliest tokens. The model may give more, if the prompt is to have more.
    as_ids: bool = False
    with_stop: bool = False  # whether the token that stops the answer has an entry

    def new(self, piece: Completion) -> list[Logprob]:
        return self.of(piece.logprobs if self.with_stop else shown_logprobs(piece))

    def of(self, entries: Iterable[Logprob]) -> list[Logprob]:
        return [self._listed(entry) for entry in entries]

    def _listed(self, entry: Logprob) -> Logprob:
        if not self.as_ids:
            return replace(entry, top_logprobs=entry.top_logprobs[: self.top])
        return replace(entry, token=f"token_id:{entry.id}", top_logprobs=(*self.of(entry.top_logprobs[: self.top]),))


class ChatChoice:
    def __init__(self, reader: AnswerParser, listing: Listing | None, with_thought: bool = True) -> None:
        self._reader, self._listing, self._with_thought = reader, listing, with_thought
        self._texts: list[str] = []
        self._entries: list[msgspec.Raw] = []

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def idle(self) -> Json:
        return {"delta": {"content": ""}, "logprobs": None, "finish_reason": None}

    def streamed(self, piece: Completion) -> Json | None:
        delta, entries = self._new(piece.text, last=bool(piece.finish_reason)), self._entries_of(piece)
        if not (delta or entries or piece.finish_reason):
            return None
        return {"delta": delta, **self._rest(entries, piece.finish_reason)}

    def keep(self, piece: Completion) -> None:
        self._texts.append(piece.text)
        self._entries += map(encoded, self._entries_of(piece))

    def whole(self, finish_reason: str) -> Json:
        new = self._new("".join(self._texts), last=True)
        for call in new.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if "tool_calls" in new else "", "refusal": None, **new}
        return {"message": message, **self._rest(self._entries, finish_reason)}

    def _new(self, text: str, last: bool) -> Json:
        parts = self._reader.read(text, last)
        thought = parts.reasoning if self._with_thought else ""
        new = {"reasoning_content": thought, "content": parts.content, "tool_calls": [*map(_call, parts.calls)]}
        return {name: value for name, value in new.items() if value}

    def _entries_of(self, piece: Completion) -> list[Json]:
        return logprob_entries(self._listing.new(piece)) if self._listing else []

    def _rest(self, entries: object, finish_reason: str | None) -> Json:
        called = finish_reason == "stop" and self._reader.has_called
        return {
            "logprobs": {"content": entries, "refusal": None} if self._listing else None,
            "finish_reason": "tool_calls" if called else finish_reason,
        }


class TextChoice:
    def __init__(self, offset: int, listing: Listing | None, echo: bool) -> None:
        """`offset` is where its text starts."""
        self._offsets, self._listing, self._echo = Offsets(offset), listing, echo
        self._texts: list[str] = []
        self._kept = _columns([]) if listing else None

    def opening(self) -> None:
        return None

    def idle(self) -> Json:
        return {"text": "", "logprobs": None, "finish_reason": None}

    def streamed(self, piece: Completion) -> Json | None:
        placed = self._placed(piece)
        if not (piece.text or placed or piece.finish_reason):
            return None
        logprobs = _columns(placed) if self._listing else None
        return {"text": piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def keep(self, piece: Completion) -> None:
        self._texts.append(piece.text)
        if self._kept:
            for name, column in _columns(self._placed(piece)).items():
                self._kept[name] += column

    def whole(self, finish_reason: str) -> Json:
        return {"text": "".join(self._texts), "logprobs": self._kept, "finish_reason": finish_reason}

    def _placed(self, piece: Completion) -> list[tuple[Logprob, int]]:
        if not self._listing:
            return []
        entries = self._listing.of(piece.prompt_logprobs if self._echo else ()) + self._listing.new(piece)
        return self._offsets.add(piece.text, entries, last=bool(piece.finish_reason))


def encoded(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def _columns(placed: list[tuple[Logprob, int]]) -> Json:
    """A prompt's first token has no logprob."""
    return {
        "tokens": [each.token for each, _ in placed],
        "token_logprobs": [None if each.logprob is None else _value(each) for each, _ in placed],
        "top_logprobs": [None if each.logprob is None else encoded(_likeliest(each)) for each, _ in placed],
        "text_offset": [offset for _, offset in placed],
    }


def by_token_id(entry: Logprob, top: int) -> Json | None:
    """As vLLM's `prompt_logprobs` has a position. A token's rank is known only if it is among the likeliest."""
    if entry.logprob is None:
        return None
    ranks = {rival.id: rank for rank, rival in enumerate(entry.top_logprobs, 1)}
    return {
        str(each.id): {"logprob": _value(each), "rank": ranks.get(each.id), "decoded_token": each.token}
        for each in (entry, *entry.top_logprobs[:top])
    }


def _likeliest(entry: Logprob) -> dict[str, float]:
    """Of two tokens with the same text, such as parts of characters, the likelier counts."""
    found: dict[str, float] = {}
    for each in (*entry.top_logprobs, entry):
        found.setdefault(each.token, _value(each))
    return found


def logprob_entries(logprobs: Iterable[Logprob]) -> list[Json]:
    return [_entry(each) | {"top_logprobs": [*map(_entry, each.top_logprobs)]} for each in logprobs]


def _call(part: CallPart) -> Json:
    if part.name is None:
        return {"index": part.index, "function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"index": part.index, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def shown_logprobs(piece: Completion) -> tuple[Logprob, ...]:
    """The token that stops an answer is no part of it."""
    return piece.logprobs[:-1] if piece.finish_reason == "stop" else piece.logprobs


def _entry(entry: Logprob) -> Json:
    return {"token": entry.token, "bytes": list(entry.bytes), "logprob": _value(entry)}


def _value(entry: Logprob) -> float:
    return max(entry.logprob, _NEVER) if entry.logprob is not None else _NEVER
