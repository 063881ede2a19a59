"""An answer in the shapes of `/v1/responses`. Each block is an output item."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from itertools import count

import msgspec

from triton_ssd.serve.gateway.blocks import Blocks, Change, Step
from triton_ssd.serve.gateway.errors import ApiError, openai_error
from triton_ssd.serve.gateway.responses.body import ResponsesBody
from triton_ssd.serve.gateway.responses.items import Item
from triton_ssd.serve.gateway.responses.memory import ItemMemory
from triton_ssd.serve.gateway.responses.tools import is_hosted
from triton_ssd.serve.gateway.shapes import Json, encoded
from triton_ssd.serve.gateway.upstream import Upstream

_REPEATED = {"instructions", "max_output_tokens", "tool_choice", "parallel_tool_calls", "text", "reasoning", "metadata"}


class ResponsesAnswer:
    stream_end = b""

    def __init__(self, body: ResponsesBody, upstream: Upstream, memory: ItemMemory) -> None:
        chat = body.translated(partial(memory.find, upstream.tenant))
        self._blocks = Blocks(chat.generation(), upstream)
        self._callees = chat.callees
        self._keep = partial(memory.keep, upstream.tenant) if body.store else None
        self._items: list[Item] = []
        self._numbers = count()
        self._has_started = False
        self._envelope = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": upstream.model_name,
            **_settings(body, upstream),
        }

    async def whole(self) -> bytes:
        async with aclosing(self._blocks.changes()) as changes:
            async for change in changes:
                self._take(change)
        return msgspec.json.encode(self._ended())

    async def events(self) -> AsyncGenerator[Json, None]:
        async with aclosing(self._blocks.changes()) as changes:
            async for change in changes:
                for event in self._start():
                    yield event
                for name, fields in self._take(change).events(change):
                    yield self._event(f"response.{name}", fields)
        response = self._ended()
        yield self._event(f"response.{response['status']}", {"response": response})

    def pings(self, prompt_tokens: int) -> list[Json]:
        """This API has no ping event. A client may replace its response with this one, so it has all output so far."""
        return self._start() or [self._event("response.in_progress", {"response": self._in_progress()})]

    def failure(self, error: ApiError) -> list[Json]:
        """OpenAI's package raises only for an event that has an `error` in it."""
        described = openai_error(error)["error"]
        response = self._ended() | {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        first = self._event("error", described | {"error": described})
        return [first, self._event("response.failed", {"response": response | {"incomplete_details": None}})]

    def _start(self) -> list[Json]:
        if self._has_started:
            return []
        self._has_started = True
        fields = {"response": self._in_progress()}
        return [self._event("response.created", fields), self._event("response.in_progress", fields)]

    def _take(self, change: Change) -> Item:
        if change.step is Step.OPEN:
            self._items.append(Item(change.block, self._callees))
        if change.step is Step.CLOSE and self._keep:
            self._keep(self._items[-1].to_keep())
        return self._items[-1]

    def _event(self, name: str, fields: Json) -> Json:
        return fields | {"type": name, "sequence_number": next(self._numbers)}

    def _in_progress(self) -> Json:
        output = [item.as_json() | ({} if item.block.whole else {"status": "in_progress"}) for item in self._items]
        return self._envelope | {"status": "in_progress", "output": output, "usage": None}

    def _ended(self) -> Json:
        blocks = self._blocks
        is_whole = blocks.finish_reason == "stop"
        return self._envelope | {
            "status": "completed" if is_whole else "incomplete",
            "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
            "output": [item.as_json() for item in self._items],
            "usage": {
                "input_tokens": blocks.prompt_tokens,
                "input_tokens_details": {"cached_tokens": blocks.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": blocks.output_tokens,
                "output_tokens_details": {"reasoning_tokens": blocks.thought_tokens},
                "total_tokens": blocks.prompt_tokens + blocks.output_tokens,
            },
        }


def _settings(body: ResponsesBody, upstream: Upstream) -> Json:
    """A response repeats those of its request. Several events hold them and they may be large, so they are encoded."""
    sampling = {"top_p": 1.0, **upstream.defaults, **body.shared()}
    settings = {
        **body.model_dump(include=_REPEATED),
        **{name: sampling[name] for name in ("temperature", "top_p")},
        **dict.fromkeys(("error", "incomplete_details", "previous_response_id")),
        "tools": [tool for tool in body.tools if not is_hosted(tool)],
        "store": False,  # The response itself cannot be fetched again.
        "truncation": "disabled",
    }
    return {name: encoded(value) for name, value in settings.items()}
