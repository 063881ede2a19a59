"""An answer in the shapes of `/v1/responses`. Each block is an output item."""

import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import count

import msgspec

from triton_ssd.serve.gateway.blocks import Block, Blocks, Change, Kind, Step
from triton_ssd.serve.gateway.completions.choices import logprob_entries
from triton_ssd.serve.gateway.errors import ApiError, openai_error
from triton_ssd.serve.gateway.responses.body import ResponsesBody
from triton_ssd.serve.gateway.shapes import Json
from triton_ssd.serve.gateway.upstream import Upstream

# The start of an item's id, and what the events for its text are named after.
_NAMES = {
    Kind.THOUGHT: ("rs", "reasoning_text"),
    Kind.TEXT: ("msg", "output_text"),
    Kind.CALL: ("fc", "function_call_arguments"),
}


class ResponsesAnswer:
    stream_end = b""

    def __init__(self, body: ResponsesBody, upstream: Upstream) -> None:
        self._blocks, self._numbers = Blocks(body.as_chat(), upstream, body.names), count()
        self._envelope = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": upstream.model_name,
            **_settings(body, upstream),
        }

    async def whole(self) -> bytes:
        await self._blocks.read_all()
        return msgspec.json.encode(self._ended())

    async def events(self) -> AsyncGenerator[Json, None]:
        async with aclosing(self._blocks.changes()) as changes:
            async for change in changes:
                for name, fields in self._events_of(change):
                    yield self._event(f"response.{name}", fields)
        response = self._ended()
        yield self._event(f"response.{response['status']}", {"response": response})

    def failure(self, error: ApiError) -> list[Json]:
        """OpenAI's package raises only for an event that has an `error` in it."""
        described = openai_error(error)["error"]
        response = self._ended() | {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        first = self._event("error", described | {"error": described})
        return [first, self._event("response.failed", {"response": response | {"incomplete_details": None}})]

    def _event(self, name: str, fields: Json) -> Json:
        return fields | {"type": name, "sequence_number": next(self._numbers)}

    def _events_of(self, change: Change) -> Iterator[tuple[str, Json]]:
        block, stem = change.block, _NAMES[change.block.kind][1]
        place, is_call = {"output_index": block.index}, block.kind is Kind.CALL
        within = place | {"item_id": _id(block)} | ({} if is_call else {"content_index": 0})
        if change.step is Step.START:
            response: Json = self._envelope | {"status": "in_progress", "output": [], "usage": None}
            yield from ((name, {"response": response}) for name in ("created", "in_progress"))
        elif change.step is Step.OPEN:
            empty: Json = {} if is_call else {"content": []}
            yield "output_item.added", place | {"item": _item(block) | empty | {"status": "in_progress"}}
            if not is_call:
                yield "content_part.added", within | {"part": _part(block)}
        elif change.step is Step.ADD:
            logprobs = {"logprobs": logprob_entries(change.logprobs)} if block.kind is Kind.TEXT else {}
            yield f"{stem}.delta", within | {"delta": change.text} | logprobs
        elif is_call:
            yield f"{stem}.done", within | {"name": block.name, "arguments": block.text}
            yield "output_item.done", place | {"item": _item(block)}
        else:
            yield f"{stem}.done", within | _part(block)
            yield "content_part.done", within | {"part": _part(block)}
            yield "output_item.done", place | {"item": _item(block)}

    def _ended(self) -> Json:
        blocks, is_whole = self._blocks, self._blocks.finish_reason == "stop"
        return self._envelope | {
            "status": "completed" if is_whole else "incomplete",
            "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
            "output": [*map(_item, blocks.all)],
            "usage": {
                "input_tokens": blocks.prompt_tokens,
                "input_tokens_details": {"cached_tokens": blocks.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": blocks.output_tokens,
                "output_tokens_details": {"reasoning_tokens": blocks.thought_tokens},
                "total_tokens": blocks.prompt_tokens + blocks.output_tokens,
            },
        }


def _settings(body: ResponsesBody, upstream: Upstream) -> Json:
    """A response repeats those of its request."""
    repeated = {
        "instructions",
        "max_output_tokens",
        "tool_choice",
        "parallel_tool_calls",
        "text",
        "reasoning",
        "metadata",
    }
    sampling = {"top_p": 1.0, **upstream.defaults, **body.shared()}
    return {
        **body.model_dump(include=repeated),
        **{name: sampling[name] for name in ("temperature", "top_p")},
        **dict.fromkeys(("error", "incomplete_details", "previous_response_id")),
        "tools": body.functions(),
        "store": False,
        "truncation": "disabled",
    }


def _id(block: Block) -> str:
    return f"{_NAMES[block.kind][0]}_{block.key}"


def _item(block: Block) -> Json:
    common = {"id": _id(block), "status": "completed" if block.whole else "incomplete"}
    if block.kind is Kind.CALL:
        call = {"call_id": f"call_{block.key}", "name": block.name, "arguments": block.text}
        return {"type": "function_call", **common, **call}
    if block.kind is Kind.THOUGHT:
        return {"type": "reasoning", **common, "summary": [], "content": [_part(block)]}
    return {"type": "message", **common, "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    part = {"type": _NAMES[block.kind][1], "text": block.text}
    return (
        part if block.kind is Kind.THOUGHT else part | {"annotations": [], "logprobs": logprob_entries(block.logprobs)}
    )
