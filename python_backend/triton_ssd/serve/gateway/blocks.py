"""A chat's answer as blocks, one after the other: a thought, a text, and calls. Responses and Messages stream it so."""

import secrets
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from triton_ssd.serve.gateway.completions.bodies import ChatBody
from triton_ssd.serve.gateway.completions.choices import shown_logprobs
from triton_ssd.serve.gateway.errors import ApiError
from triton_ssd.serve.gateway.upstream import Upstream
from triton_ssd_client import Completion, Logprob


class Kind(Enum):
    THOUGHT = auto()
    TEXT = auto()
    CALL = auto()


class Step(Enum):
    START = auto()  # of the answer
    OPEN = auto()
    ADD = auto()
    CLOSE = auto()


@dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""  # of the function that it calls
    text: str = ""  # of a call, its arguments
    logprobs: list[Logprob] = field(default_factory=list)
    key: str = field(default_factory=lambda: secrets.token_hex(12))  # for its ids
    whole: bool = False  # The model has ended it, and no limit has.


class Change(NamedTuple):
    step: Step
    block: Block
    text: str = ""
    logprobs: tuple[Logprob, ...] = ()


class Blocks:
    """Its figures are those of the pieces so far."""

    def __init__(self, chat: ChatBody, upstream: Upstream, names: Mapping[str, str], thoughts: bool = True) -> None:
        """`names` has the API's own names for fields of `chat`. Without `thoughts`, they get no block."""
        self.all: list[Block] = []
        self.prompt_tokens = self.cached_tokens = self.output_tokens = self.thought_tokens = 0
        self.finish_reason: str | None = None
        self.stop_word = ""
        self._chat, self._upstream, self._names, self._thoughts = chat, upstream, names, thoughts
        self._parser = chat.parser(upstream.format, separate_reasoning=True)
        self._logprobs: tuple[Logprob, ...] = ()  # of tokens whose text is held back

    @property
    def has_called(self) -> bool:
        return self.finish_reason == "stop" and self._parser.has_called

    async def changes(self) -> AsyncGenerator[Change, None]:
        try:
            async with aclosing(self._upstream.stream(self._chat.requests())) as pieces:
                async for _, piece in pieces:
                    is_first, self.prompt_tokens = not self.prompt_tokens, piece.prompt_tokens
                    if is_first:
                        yield Change(Step.START, Block(0, Kind.TEXT))
                    for change in self._take(piece):
                        yield change
        except ApiError as error:
            raise error.renamed(self._names) from error

    async def read_all(self) -> None:
        async with aclosing(self.changes()) as changes:
            async for _ in changes:
                pass

    def _take(self, piece: Completion) -> Iterator[Change]:
        parts = self._parser.read(piece.text, last=bool(piece.finish_reason))
        self.output_tokens += len(piece.token_ids)
        self._logprobs += shown_logprobs(piece)
        if parts.reasoning:  # Where a thought ends within a piece, its share is estimated by the characters.
            answered = len(parts.content) + sum(len(call.arguments) for call in parts.calls)
            self.thought_tokens += round(
                len(piece.token_ids) * len(parts.reasoning) / (len(parts.reasoning) + answered)
            )
        yield from self._add(Kind.THOUGHT, parts.reasoning * self._thoughts)
        yield from self._add(Kind.TEXT, parts.content)
        for call in parts.calls:
            yield from self._add(Kind.CALL, call.arguments, call.name)
        if parts.reasoning or parts.content or parts.calls:
            self._logprobs = ()
        if piece.finish_reason:
            yield from self._finish(piece)

    def _add(self, kind: Kind, text: str, name: str | None = None) -> Iterator[Change]:
        """A `name` begins a call."""
        if name is not None or (text and not (self.all and self.all[-1].kind is kind)):
            yield from self._open(kind, name or "")
        if text:
            block, logprobs = self.all[-1], self._logprobs if kind is Kind.TEXT else ()
            block.text += text
            block.logprobs += logprobs
            yield Change(Step.ADD, block, text, logprobs)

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
        if not self.all:  # Clients count on a first block.
            yield from self._open(Kind.TEXT)
        self.all[-1].whole = piece.finish_reason == "stop"
        yield Change(Step.CLOSE, self.all[-1])
