"""An answer in the shapes of `/v1/messages`."""

import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

import msgspec

from triton_ssd.serve.gateway.blocks import Block, Blocks, Change, Kind, Step
from triton_ssd.serve.gateway.errors import ApiError, anthropic_error
from triton_ssd.serve.gateway.messages.body import CountBody, MessagesBody
from triton_ssd.serve.gateway.shapes import Json
from triton_ssd.serve.gateway.upstream import Upstream

# The type of a delta, and its key for the text.
_DELTAS = {
    Kind.THOUGHT: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Some clients send a thought back only if it has one. Ours is never checked.
_PINGS_FOR_A_DELTA = 80  # four minutes of them


class MessagesAnswer:
    stream_end = b""

    def __init__(self, body: MessagesBody, upstream: Upstream) -> None:
        self._blocks = Blocks(body.translated().generation(), upstream, with_thoughts=body.wants_thoughts)
        self._stop_sequences = body.stop_sequences
        self._has_started = False
        self._pings_in_a_row = 0
        self._envelope = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self._envelope["model"] = upstream.model_name

    async def whole(self) -> bytes:
        async for _ in self._blocks.changes():
            pass
        content = [*map(_content, self._blocks.all)]
        return msgspec.json.encode({**self._envelope, "content": content, **self._stop(), "usage": self._usage()})

    async def events(self) -> AsyncGenerator[Json, None]:
        async with aclosing(self._blocks.changes()) as changes:
            async for change in changes:
                self._pings_in_a_row = 0
                for event in (*self._start(self._blocks.prompt_tokens), *_events_of(change)):
                    yield event
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def pings(self, prompt_tokens: int) -> list[Json]:
        """Claude Code gives up after ten minutes of nothing but pings, so it gets an empty delta now and then.

        That is kept rare, because a client could take a `message_delta` for the end.
        """
        self._pings_in_a_row += 1
        if self._pings_in_a_row % _PINGS_FOR_A_DELTA:
            return [*self._start(prompt_tokens), {"type": "ping"}]
        usage = {"output_tokens": self._blocks.output_tokens}
        return [{"type": "message_delta", "delta": self._stop(), "usage": usage}]

    def failure(self, error: ApiError) -> list[Json]:
        return [anthropic_error(error)]

    def _start(self, prompt_tokens: int) -> list[Json]:
        if self._has_started:
            return []
        self._has_started = True
        usage = dict.fromkeys(self._usage(), 0) | {"input_tokens": prompt_tokens, "output_tokens_details": None}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._envelope | empty}]

    def _stop(self) -> Json:
        blocks = self._blocks
        if blocks.stop_word and blocks.stop_word in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": blocks.stop_word}
        reason = None
        if blocks.finish_reason == "stop":
            reason = "tool_use" if blocks.calls.are_complete else "end_turn"
        elif blocks.finish_reason:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Here, the input tokens are those that were not cached."""
        blocks = self._blocks
        return {
            "input_tokens": blocks.prompt_tokens - blocks.cached_tokens,
            "cache_read_input_tokens": blocks.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": blocks.output_tokens,
            "output_tokens_details": {"thinking_tokens": blocks.thought_tokens},
        }


class CountAnswer:
    def __init__(self, body: CountBody, upstream: Upstream) -> None:
        self._generation, self._upstream = body.translated().generation(), upstream

    async def whole(self) -> bytes:
        counted = await self._upstream.prompt_alone(self._generation)
        return msgspec.json.encode({"input_tokens": counted.prompt_tokens})


def _events_of(change: Change) -> Iterator[Json]:
    block = change.block

    def delta(kind: str, key: str, text: str) -> Json:
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    if change.step is Step.OPEN:
        unsigned = {"signature": ""} if block.kind is Kind.THOUGHT else {}
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block) | unsigned}
    elif change.step is Step.ADD:
        yield delta(*_DELTAS[block.kind], change.text)
    else:
        if block.kind is Kind.THOUGHT:
            yield delta("signature_delta", "signature", _SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}


def _content(block: Block) -> Json:
    if block.kind is Kind.CALL:
        return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": block.arguments()}
    if block.kind is Kind.THOUGHT:
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}
