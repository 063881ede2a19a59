"""One request's answer: its choices, their usage, and the envelope around them."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from triton_ssd.serve.gateway.completions.bodies import Body, ChatBody, CompletionBody
from triton_ssd.serve.gateway.completions.choices import ChatChoice, Choice, TextChoice
from triton_ssd.serve.gateway.errors import ApiError, openai_error, refusal
from triton_ssd.serve.gateway.shapes import Json
from triton_ssd.serve.gateway.upstream import Upstream
from triton_ssd_client import Completion, Prompt

MAX_WHOLE_TOKENS = 2**20  # in an answer that is not streamed, which `serve` must hold


class CompletionsAnswer:
    stream_end = b"data: [DONE]\n\n"

    def __init__(self, body: ChatBody | CompletionBody, upstream: Upstream) -> None:
        self._body, self._upstream, self._requests = body, upstream, body.requests()
        self._choices = [_choice(body, prompt, upstream) for prompt, _ in self._requests]
        self._usage = _Usage(body)
        self._envelope = _envelope(body, upstream.model_name)
        # In order, which the `openai` package counts on. They wait for a first piece, so that a refusal comes alone.
        self._openings = [(index, opening) for index, each in enumerate(self._choices) if (opening := each.opening())]

    async def whole(self) -> bytes:
        """Each choice is encoded as it ends. All at once, their logprobs would hold up every port for seconds."""
        pieces: dict[int, list[Completion]] = defaultdict(list)
        choices, held = [msgspec.Raw()] * len(self._requests), 0
        async with aclosing(self._upstream.stream(self._requests)) as stream:
            async for index, piece in stream:
                self._usage.add(index, piece)
                pieces[index].append(piece)
                held += len(piece.token_ids) + len(piece.prompt_logprobs)
                held += sum(len(entry.top_logprobs) for entry in (*piece.prompt_logprobs, *piece.logprobs))
                if held > MAX_WHOLE_TOKENS:
                    limit = f"the limit of {MAX_WHOLE_TOKENS} tokens, with those of top_logprobs"
                    raise refusal("stream", f"expected true, since the whole answer is over {limit}")
                if piece.finish_reason:
                    choice = self._choices[index].whole(Completion.join(pieces.pop(index)))
                    choices[index] = msgspec.Raw(msgspec.json.encode({"index": index, **choice}))
                    await asyncio.sleep(0)
        return msgspec.json.encode({**self._envelope, "choices": choices, "usage": self._usage.as_json()})

    async def events(self) -> AsyncGenerator[Json, None]:
        async with aclosing(self._upstream.stream(self._requests)) as stream:
            async for index, piece in stream:
                self._usage.add(index, piece)
                for event in self._opening_events():
                    yield event
                if choice := self._choices[index].streamed(piece):
                    yield self._event(index, choice)
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield {**self._envelope, "choices": [], "usage": self._usage.as_json()}

    def pings(self, prompt_tokens: int) -> list[Json]:
        return self._opening_events() or [self._event(0, self._choices[0].idle())]

    def failure(self, error: ApiError) -> list[Json]:
        return [openai_error(error)]

    def _opening_events(self) -> list[Json]:
        """Those that have not been sent."""
        due, self._openings = self._openings, []
        return [self._event(index, choice) for index, choice in due]

    def _event(self, index: int, choice: Json) -> Json:
        event, options = {**self._envelope, "choices": [{"index": index, **choice}]}, self._body.stream_options
        if options and options.include_usage:
            event["usage"] = self._usage.as_json() if options.continuous_usage_stats else None
        return event


class _Usage:
    """A prompt counts once, by its first choice, however many it has."""

    def __init__(self, body: Body) -> None:
        self._n = body.n
        self._prompts: dict[int, int] = {}
        self._cached = self._completion = 0

    def add(self, index: int, piece: Completion) -> None:
        prompt, choice = divmod(index, self._n)
        self._prompts[prompt] = piece.prompt_tokens
        self._completion += len(piece.token_ids)
        self._cached += piece.stats.cached_tokens if piece.stats and not choice else 0

    def as_json(self) -> Json:
        prompt = sum(self._prompts.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._completion,
            "total_tokens": prompt + self._completion,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }


def _choice(body: ChatBody | CompletionBody, prompt: Prompt, upstream: Upstream) -> Choice:
    if isinstance(body, CompletionBody):
        offset = len(prompt) if isinstance(prompt, str) and not body.echo else 0
        return TextChoice(offset, body.logprobs is not None, body.echo)
    return ChatChoice(body.parser(upstream.format, upstream.settings.separate_reasoning), body.logprobs)


def _envelope(body: Body, model: str) -> Json:
    prefix, kind = ("chatcmpl", "chat.completion") if isinstance(body, ChatBody) else ("cmpl", "text_completion")
    kind += ".chunk" if body.stream and isinstance(body, ChatBody) else ""
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}
