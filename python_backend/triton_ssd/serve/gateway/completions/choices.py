"""One choice of an answer in OpenAI's shapes. Its pieces are either all `streamed`, or all kept for the `whole`.

`streamed` gives None if all of a piece is held back. `keep` converts its logprobs at once, because all at the end they
would hold up every port for seconds. `idle` is a choice with nothing new in it, which breaks a silence.
"""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import msgspec

from triton_ssd.serve.gateway.completions.offsets import Offsets
from triton_ssd.serve.gateway.shapes import Json, encoded
from triton_ssd_client import Call, Completion, Logprob

CHAT_OPENING = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
_NEVER = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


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
        token = f"token_id:{entry.id}" if self.as_ids else entry.token
        top = entry.top_logprobs[: self.top]
        return replace(entry, token=token, top_logprobs=tuple(self.of(top)) if self.as_ids else top)


class Calls:
    """Follows the calls of one answer, piece by piece."""

    def __init__(self) -> None:
        self._complete: dict[int, bool] = {}

    @property
    def are_complete(self) -> bool:
        """Whether there are calls, and all are complete."""
        return bool(self._complete) and all(self._complete.values())

    def add(self, piece: Call) -> bool:
        """Says whether it begins a call."""
        is_new = piece.index not in self._complete
        self._complete[piece.index] = piece.complete
        return is_new


class ChatChoice:
    idle: ClassVar[Json] = {"delta": {"content": ""}, "logprobs": None, "finish_reason": None}

    def __init__(self, listing: Listing | None, thought_apart: bool, with_thought: bool) -> None:
        """Unless the thought is apart, the content is the whole text, with its markers."""
        self._listing, self._thought_apart, self._with_thought = listing, thought_apart, with_thought
        self._calls = Calls()
        self._pieces: list[Completion] = []
        self._entries: list[msgspec.Raw] = []

    def streamed(self, piece: Completion) -> Json | None:
        delta, entries = self._new(piece), self._entries_of(piece)
        if not (delta or entries or piece.finish_reason):
            return None
        return {"delta": delta, **self._rest(entries, piece.finish_reason)}

    def keep(self, piece: Completion) -> None:
        self._pieces.append(replace(piece, logprobs=(), prompt_logprobs=()))
        self._entries += map(encoded, self._entries_of(piece))

    def whole(self, finish_reason: str) -> Json:
        new = self._new(Completion.join(self._pieces))
        for call in new.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if "tool_calls" in new else "", "refusal": None, **new}
        return {"message": message, **self._rest(self._entries, finish_reason)}

    def _new(self, piece: Completion) -> Json:
        if not self._thought_apart:
            return {"content": piece.text} if piece.text else {}
        calls = []
        for call in piece.calls:
            is_new = self._calls.add(call)
            if is_new or call.arguments:
                calls.append(_call(call, is_new))
        thought = piece.thought if self._with_thought else ""
        new = {"reasoning_content": thought, "content": piece.content, "tool_calls": calls}
        return {name: value for name, value in new.items() if value}

    def _entries_of(self, piece: Completion) -> list[Json]:
        return logprob_entries(self._listing.new(piece)) if self._listing else []

    def _rest(self, entries: object, finish_reason: str | None) -> Json:
        called = finish_reason == "stop" and self._calls.are_complete
        return {
            "logprobs": {"content": entries, "refusal": None} if self._listing else None,
            "finish_reason": "tool_calls" if called else finish_reason,
        }


class TextChoice:
    idle: ClassVar[Json] = {"text": "", "logprobs": None, "finish_reason": None}

    def __init__(self, offset: int, listing: Listing | None, echo: bool) -> None:
        """`offset` is where its text starts."""
        self._offsets, self._listing, self._echo = Offsets(offset), listing, echo
        self._texts: list[str] = []
        self._kept = _columns([]) if listing else None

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
    ranks = {each.id: rank for rank, each in enumerate(entry.top_logprobs, 1)}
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


def _call(call: Call, is_new: bool) -> Json:
    if not is_new:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def shown_logprobs(piece: Completion) -> tuple[Logprob, ...]:
    """The token that stops an answer is no part of it."""
    return piece.logprobs[:-1] if piece.finish_reason == "stop" else piece.logprobs


def _entry(entry: Logprob) -> Json:
    return {"token": entry.token, "bytes": list(entry.bytes), "logprob": _value(entry)}


def _value(entry: Logprob) -> float:
    return max(entry.logprob, _NEVER) if entry.logprob is not None else _NEVER
