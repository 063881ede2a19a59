"""Sends an answer over HTTP."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Protocol

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from triton_ssd.serve.gateway.errors import ApiError
from triton_ssd.serve.gateway.shapes import Json

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class Answer(Protocol):
    """In the shapes of one API. Both ways of getting it raise ApiError."""

    stream_end: bytes  # what follows the last event

    async def whole(self) -> bytes: ...

    def events(self) -> AsyncGenerator[Json, None]:
        """The first waits for a first token, so that a refusal comes alone."""

    def failure(self, error: ApiError) -> list[Json]:
        """The events that end a stream which has begun."""


class AnswerResponse(Response):
    """Starlette's own streaming response fixes the status before there is a first chunk."""

    def __init__(self, answer: Answer, stream: bool) -> None:
        super().__init__()
        self._answer, self._stream = answer, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._stream:
            await Response(await self._answer.whole(), media_type="application/json")(scope, receive, send)
            return
        async with aclosing(self._answer.events()) as events:
            first = await anext(events)  # Until then, an error can still have its own status.
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await _send_event(send, first)
            await self._send_rest(send, events)
        await send({"type": "http.response.body", "body": self._answer.stream_end})

    async def _send_rest(self, send: Send, events: AsyncGenerator[Json, None]) -> None:
        try:
            async for event in events:
                await _send_event(send, event)
        except ApiError as error:
            for event in self._answer.failure(error):
                await _send_event(send, event)


async def _send_event(send: Send, event: Json) -> None:
    """In ASCII, because some clients would take a U+2028 for the end of the line. An event's type is its name."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    await send(
        {"type": "http.response.body", "body": f"{name}data: {json.dumps(event)}\n\n".encode(), "more_body": True}
    )
