"""Sends an answer over HTTP."""

import asyncio
import codecs
import json
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Protocol

import msgspec
from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from triton_ssd.serve.gateway.errors import ApiError
from triton_ssd.serve.gateway.shapes import Json

PING_SECONDS = 3.0  # of silence. Clients and proxies give up on a stream after 30 s or more.

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class WholeAnswer(Protocol):
    """An answer in the shapes of one API. Each way of getting it raises ApiError."""

    async def whole(self) -> bytes: ...


class Answer(WholeAnswer, Protocol):
    stream_end: bytes  # what follows the last event

    def events(self) -> AsyncGenerator[Json, None]:
        """The first event waits for a first token, so that a refusal comes alone."""

    def pings(self, prompt_tokens: int) -> list[Json]:
        """Events that add nothing, and start the stream if need be. Clients' idle timers do not count comments."""

    def failure(self, error: ApiError) -> list[Json]:
        """The events that end a stream which has begun."""


class StreamResponse(Response):
    """Starlette's own streaming response fixes the status before it is known whether the request is valid."""

    def __init__(self, answer: Answer, admission: asyncio.Future[int]) -> None:
        """`admission` gets the prompt's length once the request is valid and in the queue."""
        super().__init__()
        self._answer, self._admission = answer, admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = _EventStream(send)
        try:
            await self._send_events(stream)
        except ApiError as error:
            if not stream.has_begun:  # Until then, an error can still have its own status.
                raise
            scope["state"]["access"].failed(error.status, str(error))
            await stream.send(self._answer.failure(error))
        await send({"type": "http.response.body", "body": self._answer.stream_end})

    async def _send_events(self, stream: "_EventStream") -> None:
        pinging = asyncio.create_task(stream.break_silences(self._admission, self._answer.pings))
        try:
            async with aclosing(self._answer.events()) as events:
                async for event in events:
                    await stream.send([event])
        finally:
            pinging.cancel()


class _EventStream:
    """The front door's `send` never waits, so a ping cannot come between the parts of another sending."""

    def __init__(self, send: Send) -> None:
        self.has_begun = False
        self._send, self._clock = send, asyncio.get_running_loop().time
        self._silent_since = self._clock()

    async def send(self, events: Iterable[Json]) -> None:
        self._silent_since = self._clock()
        if not self.has_begun:
            self.has_begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        for event in events:
            await self._send({"type": "http.response.body", "body": _encoded(event), "more_body": True})

    async def break_silences(self, admission: asyncio.Future[int], pings: Callable[[int], list[Json]]) -> None:
        prompt_tokens = await asyncio.shield(admission)
        while True:
            if (left := self._silent_since + PING_SECONDS - self._clock()) > 0:
                await asyncio.sleep(left)
            else:
                await self.send(pings(prompt_tokens))


def _json_escape(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error("json-escape", _json_escape)


def _encoded(event: Json) -> bytes:
    """Events are sent in ASCII, because some clients would take a U+2028 for the end of the line."""
    data = msgspec.json.encode(event)
    if not data.isascii():
        data = data.decode().encode("ascii", errors="json-escape")
    name = f"event: {event['type']}\n".encode() if "type" in event else b""
    return b"%bdata: %b\n\n" % (name, data)
