"""One choice of an answer in OpenAI's shapes. A whole answer is the stream's one and only piece."""

import secrets
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Protocol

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

    def whole(self, answer: Completion) -> Json: ...


class ChatChoice:
    def __init__(self, reader: AnswerParser, with_logprobs: bool) -> None:
        self._reader, self._with_logprobs = reader, with_logprobs

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def idle(self) -> Json:
        return {"delta": {"content": ""}, "logprobs": None, "finish_reason": None}

    def streamed(self, piece: Completion) -> Json | None:
        delta = self._new(piece)
        return {"delta": delta, **self._rest(piece)} if delta or piece.finish_reason or piece.logprobs else None

    def whole(self, answer: Completion) -> Json:
        new = self._new(answer)
        for call in new.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if "tool_calls" in new else "", "refusal": None, **new}
        return {"message": message, **self._rest(answer)}

    def _new(self, piece: Completion) -> Json:
        parts = self._reader.read(piece.text, last=bool(piece.finish_reason))
        new = {"reasoning_content": parts.reasoning, "content": parts.content, "tool_calls": [*map(_call, parts.calls)]}
        return {name: value for name, value in new.items() if value}

    def _rest(self, piece: Completion) -> Json:
        entries = logprob_entries(shown_logprobs(piece))
        called = piece.finish_reason == "stop" and self._reader.has_called
        return {
            "logprobs": {"content": entries, "refusal": None} if self._with_logprobs else None,
            "finish_reason": "tool_calls" if called else piece.finish_reason,
        }


class TextChoice:
    def __init__(self, offset: int, with_logprobs: bool, echo: bool) -> None:
        """`offset` is where the first token's text stands."""
        self._offset, self._with_logprobs, self._echo = offset, with_logprobs, echo

    def opening(self) -> None:
        return None

    def idle(self) -> Json:
        return {"text": "", "logprobs": None, "finish_reason": None}

    def streamed(self, piece: Completion) -> Json | None:
        return self.whole(piece) if piece.text or piece.finish_reason or piece.logprobs else None

    def whole(self, answer: Completion) -> Json:
        # Tools that score a prompt ask for one new token and drop the last entry, so that is there even if it stops.
        new = answer.logprobs if self._echo else shown_logprobs(answer)
        logprobs = self._logprobs(answer.prompt_logprobs, new, answer.text) if self._with_logprobs else None
        return {"text": answer.text, "logprobs": logprobs, "finish_reason": answer.finish_reason}

    def _logprobs(self, prompt: tuple[Logprob, ...], new: tuple[Logprob, ...], text: str) -> Json:
        """A prompt's first token has none."""
        entries, lengths = prompt + new, [*_lengths_within(text, prompt), *(len(each.token) for each in new)]
        *offsets, self._offset = accumulate(lengths, initial=self._offset)
        return {
            "tokens": [each.token for each in entries],
            "token_logprobs": [None if each.logprob is None else _value(each) for each in entries],
            "top_logprobs": [None if each.logprob is None else _likeliest(each) for each in entries],
            "text_offset": offsets,
        }


def _lengths_within(text: str, tokens: Iterable[Logprob]) -> Iterator[int]:
    """How many of its characters start in each. A BOS is not in the text, nor is the space that SentencePiece adds."""
    data, at = text.encode(), 0
    for token in tokens:
        own = next((each for each in (token.bytes, token.bytes.removeprefix(b" ")) if data.startswith(each, at)), b"")
        at += len(own)
        yield sum(byte >> 6 != 0b10 for byte in own)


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
