"""A request's output: where it stops, its text, and what its reader has not taken yet."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import cached_property, partial

from triton_ssd.errors import GenerationError
from triton_ssd.pipeline.parts import PartCollector
from triton_ssd.pipeline.request import Chunk, FinishReason, Request, Stats
from triton_ssd.speculation.messages import Logprobs, Outcome, PromptLogprobs
from triton_ssd.speculation.paths import Tokens
from triton_ssd.text.chat.formats.parser import Kind, Part
from triton_ssd.text.chat.stop_strings import AnswerStops
from triton_ssd.text.grammars.answer_check import check_answer
from triton_ssd.text.tokens.detokenizer import Decode, IncrementalDetokenizer
from triton_ssd.text.tokens.offsets import TokenOffsets


class Output:
    """Takes tokens one at a time, as plain decoding does, so nothing here depends on where a round ends.

    Writing never waits for the reader. What it has not taken piles up as one chunk, at most the whole answer.
    """

    def __init__(self, request: Request, end_tokens: frozenset[int], decode: Decode) -> None:
        self.stopped = False  # by an end token or a stop string
        self._request, self._end_tokens = request, end_tokens
        self._decode = partial(decode, with_special=True) if request.with_special_tokens else decode
        hidden = () if request.with_special_tokens else request.special_in_stop_words
        self._stops = AnswerStops(request.stop_words, request.layout, hidden, request.keeps_stop)
        self._places = TokenOffsets() if request.layout.thought else None
        self._is_bare = request.layout.is_bare
        self._end_token: int | None = None
        self._prompt = request.prompt if request.return_prompt or request.scores_prompt else ()
        self._prompt_logprobs: PromptLogprobs | None = None
        self._length = 0
        self._text = [request.echo]
        self._parts = PartCollector() if request.return_parts else None
        self._to_check: list[str] = []  # the whole content, if it has a schema to check
        self._tokens: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._end: tuple[FinishReason, Stats] | Exception | None = None
        self._news = asyncio.Event()

    @property
    def stop_word(self) -> str:
        return self._stops.word

    @property
    def reasoning_tokens(self) -> int:
        """The tokens within thoughts. One that is still open ends where a stop string has cut the text."""
        if not self._places:
            return 0
        thoughts = (range(each.start, min(each.stop, self._stops.length)) for each in self._stops.parser.thoughts)
        return sum(map(self._places.count, thoughts))

    def add(self, outcome: Outcome) -> int:
        """Take tokens up to the first that stops the answer, and say how many."""
        tokens = outcome.tokens[: self._request.max_tokens]  # With a `max_tokens` of 0, the prefill's token is dropped.
        kept = 0
        if outcome.prompt_logprobs is not None:
            self._prompt_logprobs = outcome.prompt_logprobs
        while kept < len(tokens) and not self.stopped:
            self._add(tokens[kept])
            kept += 1
        self._tokens += tokens[:kept]
        self._logprobs += outcome.logprobs[:kept]
        if self._request.stream:
            self.wake()
        return kept

    def may_stop_within(self, tokens: Tokens) -> bool:
        """Whether the tokens could end the answer. This is quick, since it decodes nothing."""
        request = self._request
        return bool(request.stop_words or request.content_stop_tokens) or not self._end_tokens.isdisjoint(tokens)

    def flush(self) -> None:
        """No token will follow: release the text that was held back."""
        rest = self._detokenizer.held
        kept = self._text_of_end(rest)
        is_content = self._stops.would_count(kept)
        self._write(self._stops.flush(rest, self._may_stop))
        self.stopped |= self._stops.matched
        if kept and not self._stops.matched:
            self._text.append(kept)
            if self._parts and is_content:
                self._parts.add([Part(Kind.CONTENT, kept, kept)])

    def close(self, end: tuple[FinishReason, Stats] | Exception) -> None:
        self._end = end
        self.wake()

    def wake(self) -> None:
        self._news.set()

    async def chunks(self, keep_alive: Callable[[], float | None]) -> AsyncIterator[Chunk]:
        """After `keep_alive()` seconds of silence, there is an empty chunk. `wake` starts that wait anew."""
        if self._request.return_admission and not self._end:
            yield Chunk("", (), len(self._request.prompt), admission=True)
        while not self._end:
            try:
                async with asyncio.timeout(keep_alive()):
                    await self._news.wait()
            except TimeoutError:
                yield Chunk("", (), len(self._request.prompt))
            else:
                self._news.clear()
                if self._streamable and not self._end:
                    yield self._take()
        await self._check_schema()
        if not isinstance(self._end, Exception):
            yield self._take(*self._end)
            return
        if self._streamable:
            yield self._take()
        raise self._end

    async def _check_schema(self) -> None:
        """Only an answer that the model itself has ended is promised to be valid. A call has no content."""
        if self._to_check and self.stopped and not (self.stop_word or isinstance(self._end, Exception)):
            try:
                await check_answer(self._request.schema_to_check, "".join(self._to_check))
            except GenerationError as error:
                self._end = error

    @property
    def _streamable(self) -> bool:
        return self._request.stream and bool(self._tokens)

    @property
    def _may_stop(self) -> bool:
        return self._length > self._request.min_tokens

    @cached_property
    def _detokenizer(self) -> IncrementalDetokenizer:
        return IncrementalDetokenizer(self._decode, self._request.prompt)

    def _add(self, token: int) -> None:
        self._length += 1
        if token in self._end_tokens or self._ends_content(token):
            self.stopped = True
            self._end_token = token
            return
        piece = self._detokenizer.add(token) + self._stops.stand_in(token)
        if self._places:
            self._places.add(piece, self._detokenizer.held)
        self._write(self._stops.add(piece, self._may_stop))
        self.stopped = self._stops.matched

    def _write(self, parts: list[Part]) -> None:
        for part in parts:
            self._text.append(part.text if self._is_bare else part.source)
        if self._parts:
            self._parts.add(parts)
        if self._request.schema_to_check:
            self._to_check += (part.text for part in parts if part.kind is Kind.CONTENT)

    def _text_of_end(self, held: str) -> str:
        """The text of the token that ended the answer, if the request keeps it.

        The parser does not get it, because it would join a call's arguments, or turn a frame's closing into text.
        """
        if self._end_token is None or not self._request.keeps_stop:
            return ""
        return (self._detokenizer.add(self._end_token) + self._detokenizer.held).removeprefix(held)

    def _ends_content(self, token: int) -> bool:
        named = token in self._request.content_stop_tokens and self._may_stop
        return named and self._stops.would_count(self._decode((token,)))

    def _take(self, reason: FinishReason | None = None, stats: Stats | None = None) -> Chunk:
        chunk = Chunk(
            "".join(self._text),
            tuple(self._tokens),
            len(self._request.prompt),
            reason,
            stats,
            tuple(self._logprobs),
            self._prompt,
            self._prompt_logprobs,
            parts=self._parts.take(self._stops.parser.complete_calls) if self._parts else None,
        )
        self._text, self._tokens, self._logprobs = [], [], []
        self._prompt, self._prompt_logprobs = (), None  # Only the first chunk has these.
        return chunk
