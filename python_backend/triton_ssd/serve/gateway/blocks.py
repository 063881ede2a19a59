"""A chat's answer as blocks, one after the other: a thought, a text, and calls. Responses and Messages stream it so."""

import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

import msgspec
from pydantic_core import from_json

from triton_ssd.serve.gateway.completions.choices import Calls, logprob_entries, shown_logprobs
from triton_ssd.serve.gateway.errors import refusal
from triton_ssd.serve.gateway.generation import Generation
from triton_ssd.serve.gateway.shapes import Json, encoded
from triton_ssd.serve.gateway.upstream import Upstream
from triton_ssd_client import Call, Completion, Logprob, Part

MAX_LOGPROB_ENTRIES = 2**20  # in an answer. Its last event repeats them all, so `serve` must hold them.


class Kind(Enum):
    THOUGHT = auto()
    TEXT = auto()
    CALL = auto()


class Step(Enum):
    OPEN = auto()
    ADD = auto()
    CLOSE = auto()


@dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""  # of the function that it calls
    text: str = ""  # of a call, its arguments
    logprobs: list[msgspec.Raw] = field(default_factory=list)  # encoded as they come, since all at once takes seconds
    key: str = field(default_factory=lambda: secrets.token_hex(12))  # for its ids
    whole: bool = False  # The model has ended it, and no limit has.

    def arguments(self, partial: Literal["on", "trailing-strings"] = "on") -> Json:
        """A call that was cut short gives its complete arguments, and with "trailing-strings" also a begun string."""
        with suppress(ValueError):
            return dict(from_json(self.text, allow_partial=partial))
        return {}


class Change(NamedTuple):
    step: Step
    block: Block
    text: str = ""
    logprobs: tuple[msgspec.Raw, ...] = ()


class Blocks:
    """Reads an answer into blocks. Its counts are those of the pieces so far."""

    def __init__(self, generation: Generation, upstream: Upstream, with_thoughts: bool = True) -> None:
        self.all: list[Block] = []
        self.prompt_tokens = self.cached_tokens = self.output_tokens = self.thought_tokens = 0
        self.finish_reason: str | None = None
        self.stop_word = ""
        self._generation, self._upstream, self._with_thoughts = generation, upstream, with_thoughts
        self.calls = Calls()
        self._logprob_entries = 0
        self._logprobs: tuple[Logprob, ...] = ()  # of tokens whose text is held back

    async def changes(self) -> AsyncGenerator[Change, None]:
        async with aclosing(self._upstream.stream(self._generation)) as pieces:
            async for _, piece in pieces:
                for change in self._take(piece):
                    yield change

    def _take(self, piece: Completion) -> Iterator[Change]:
        self.prompt_tokens = piece.prompt_tokens
        self.output_tokens += len(piece.token_ids)
        self._logprobs += shown_logprobs(piece)
        for part in piece.parts:
            yield from self._add_part(part)
        if piece.parts:
            self._logprobs = ()
        if piece.finish_reason:
            yield from self._finish(piece)

    def _add_part(self, part: Part) -> Iterator[Change]:
        if isinstance(part, Call):
            yield from self._add(Kind.CALL, part.arguments, part.name if self.calls.add(part) else None)
        elif part.type == "content":
            yield from self._add(Kind.TEXT, part.text)
        elif self._with_thoughts:
            yield from self._add(Kind.THOUGHT, part.text)

    def _add(self, kind: Kind, text: str, name: str | None = None) -> Iterator[Change]:
        """A `name` begins a call."""
        if name is not None or (text and not (self.all and self.all[-1].kind is kind)):
            yield from self._open(kind, name or "")
        if text:
            block = self.all[-1]
            logprobs = self._encoded_logprobs() if kind is Kind.TEXT else ()
            block.text += text
            block.logprobs += logprobs
            yield Change(Step.ADD, block, text, logprobs)

    def _encoded_logprobs(self) -> tuple[msgspec.Raw, ...]:
        self._logprob_entries += sum(1 + len(each.top_logprobs) for each in self._logprobs)
        if self._logprob_entries > MAX_LOGPROB_ENTRIES:
            raise refusal("top_logprobs", f"the answer is over the limit of {MAX_LOGPROB_ENTRIES} logprobs in all")
        entries, self._logprobs = logprob_entries(self._logprobs), ()
        return tuple(map(encoded, entries))

    def _open(self, kind: Kind, name: str = "") -> Iterator[Change]:
        if self.all:
            self.all[-1].whole = True
            yield Change(Step.CLOSE, self.all[-1])
        self.all.append(Block(len(self.all), kind, name))
        yield Change(Step.OPEN, self.all[-1])

    def _finish(self, piece: Completion) -> Iterator[Change]:
        self.finish_reason = piece.finish_reason
        if piece.stats:
            self.cached_tokens, self.stop_word = piece.stats.cached_tokens, piece.stats.stop_word
            self.thought_tokens = piece.stats.reasoning_tokens
        if not self.all:  # Clients count on a first block.
            yield from self._open(Kind.TEXT)
        self.all[-1].whole = piece.finish_reason == "stop"
        yield Change(Step.CLOSE, self.all[-1])
