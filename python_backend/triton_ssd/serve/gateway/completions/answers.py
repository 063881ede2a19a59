"""One request's answer: its choices, their usage, and the envelope around them."""

import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import islice

import msgspec

from triton_ssd.serve.gateway.completions.bodies import Body, ChatBody, CompletionBody
from triton_ssd.serve.gateway.completions.choices import CHAT_OPENING, ChatChoice, Listing, TextChoice, by_token_id
from triton_ssd.serve.gateway.errors import ApiError, openai_error, refusal
from triton_ssd.serve.gateway.shapes import Json, encoded
from triton_ssd.serve.gateway.upstream import Upstream
from triton_ssd_client import Completion

MAX_WHOLE_TOKENS = 2**20  # in an answer that is not streamed, which `serve` must hold


class CompletionsAnswer:
    stream_end = b"data: [DONE]\n\n"

    def __init__(self, body: ChatBody | CompletionBody, upstream: Upstream) -> None:
        self._body, self._upstream = body, upstream
        self._generation = generation = body.generation()
        self._choices = {
            index: _choice(body, generation.own_inputs(index), upstream) for index in range(len(generation))
        }
        self._usage = _Usage(body)
        self._envelope = _envelope(body, upstream.model_name)
        # In order, which the `openai` package counts on. They wait for a first piece, so that a refusal comes alone.
        self._unopened = list(self._choices) if isinstance(body, ChatBody) else []

    async def whole(self) -> bytes:
        choices = [msgspec.Raw()] * len(self._generation)
        held = 0
        of_answer: Json = defaultdict(list)
        of_choices: dict[int, Json] = defaultdict(lambda: defaultdict(list))
        async with aclosing(self._upstream.stream(self._generation)) as pieces:
            async for index, piece in pieces:
                self._usage.add(index, piece)
                held += self._weight(piece)
                if held > MAX_WHOLE_TOKENS:
                    limit = f"the limit of {MAX_WHOLE_TOKENS} tokens, with those of top_logprobs"
                    raise refusal("stream", f"expected true, since the whole answer is over {limit}")
                self._choices[index].keep(piece)
                for kept, new in zip((of_answer, of_choices[index]), self._extras(index, piece), strict=True):
                    for name, items in new.items():
                        kept[name] += items
                if piece.finish_reason:
                    choice = self._choices.pop(index).whole(piece.finish_reason)
                    choices[index] = encoded({"index": index, **choice, **of_choices.pop(index)})
        return msgspec.json.encode({**self._envelope, "choices": choices, "usage": self._usage.as_json(), **of_answer})

    async def events(self) -> AsyncGenerator[Json, None]:
        async with aclosing(self._upstream.stream(self._generation)) as pieces:
            async for index, piece in pieces:
                self._usage.add(index, piece)
                events = self._opening_events()
                of_answer, of_choice = self._extras(index, piece)
                choice = self._choices[index].streamed(piece)
                if choice or of_choice:
                    events.append(self._event(index, (choice or self._choices[index].idle) | of_choice))
                if piece.finish_reason:
                    del self._choices[index]
                for event in events:
                    yield event | of_answer
                    of_answer = {}
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield {**self._envelope, "choices": [], "usage": self._usage.as_json()}

    def pings(self, prompt_tokens: int) -> list[Json]:
        """A choice that has ended gets no more events, or a client would take it for unfinished."""
        running = islice(self._choices.items(), 1)
        return self._opening_events() or [self._event(index, choice.idle) for index, choice in running]

    def failure(self, error: ApiError) -> list[Json]:
        return [openai_error(error)]

    def _weight(self, piece: Completion) -> int:
        """The tokens that it adds to a whole answer."""
        alternatives = sum(len(entry.top_logprobs) for entry in (*piece.prompt_logprobs, *piece.logprobs))
        prompt_ids = len(piece.prompt_ids) if self._body.return_token_ids else 0
        return len(piece.token_ids) + len(piece.prompt_logprobs) + alternatives + prompt_ids

    def _extras(self, index: int, piece: Completion) -> tuple[Json, Json]:
        """What is new in vLLM's further lists, of the answer and of the choice. A chat has its prompt's just once."""
        body = self._body
        of_prompt: Json = {}
        if body.return_token_ids and piece.prompt_ids:
            of_prompt["prompt_token_ids"] = piece.prompt_ids
        if body.prompt_logprobs is not None:
            entries = (by_token_id(entry, body.prompt_logprobs) for entry in piece.prompt_logprobs)
            of_prompt["prompt_logprobs"] = [*map(encoded, entries)]
        own = {"token_ids": piece.token_ids} if body.return_token_ids else {}
        if isinstance(body, CompletionBody):
            return {}, own | of_prompt
        return (of_prompt if index == 0 else {}), own

    def _opening_events(self) -> list[Json]:
        due, self._unopened = self._unopened, []
        return [self._event(index, CHAT_OPENING) for index in due]

    def _event(self, index: int, choice: Json) -> Json:
        event = {**self._envelope, "choices": [{"index": index, **choice}]}
        options = self._body.stream_options
        if options and options.include_usage:
            event["usage"] = self._usage.as_json() if options.continuous_usage_stats else None
        return event


class _Usage:
    """A prompt counts once, by its first choice, however many it has.

    There are no counts for a prediction, since several sources may suggest the same token.
    """

    def __init__(self, body: Body) -> None:
        self._n, self._is_chat = body.n, isinstance(body, ChatBody)
        self._prompts: dict[int, int] = {}
        self._cached = self._completion = self._reasoning = 0

    def add(self, index: int, piece: Completion) -> None:
        prompt, choice = divmod(index, self._n)
        self._prompts[prompt] = piece.prompt_tokens
        self._completion += len(piece.token_ids)
        if piece.stats:
            self._reasoning += piece.stats.reasoning_tokens
            if choice == 0:
                self._cached += piece.stats.cached_tokens

    def as_json(self) -> Json:
        prompt = sum(self._prompts.values())
        of_chat = {"completion_tokens_details": {"reasoning_tokens": self._reasoning}} if self._is_chat else {}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._completion,
            "total_tokens": prompt + self._completion,
            "prompt_tokens_details": {"cached_tokens": self._cached},
            **of_chat,
        }


def _choice(body: ChatBody | CompletionBody, inputs: Json, upstream: Upstream) -> ChatChoice | TextChoice:
    as_ids, with_stop = body.return_tokens_as_token_ids, bool(body.include_stop_str_in_output)
    if isinstance(body, CompletionBody):
        offset = 0 if body.echo else len(inputs.get("text_input", ""))
        # Tools that score a prompt ask for one new token and drop the last entry, so that is there even if it stops.
        listing = None if body.logprobs is None else Listing(body.logprobs, as_ids, with_stop or body.echo)
        return TextChoice(offset, listing, body.echo)
    apart = upstream.settings.separate_reasoning or body.needs_thought_apart
    listing = Listing(body.top_logprobs, as_ids, with_stop) if body.logprobs else None
    return ChatChoice(listing, apart, body.include_reasoning)


def _envelope(body: Body, model: str) -> Json:
    prefix, kind = "cmpl", "text_completion"
    if isinstance(body, ChatBody):
        prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    name = body.request_id or secrets.token_hex(12)
    return {"id": f"{prefix}-{name}", "object": kind, "created": int(time.time()), "model": model}
