"""Sends an answer over HTTP."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from triton_ssd.serve.gateway.answers import Answer
from triton_ssd.serve.gateway.errors import error_body, from_client
from triton_ssd.serve.gateway.shapes import Json
from triton_ssd_client import ClientError

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class AnswerResponse(Response):
    """Starlette's own streaming response fixes the status before there is a first chunk."""

    def __init__(self, answer: Answer, stream: bool) -> None:
        super().__init__()
        self._answer, self._stream = answer, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._stream:
            await Response(await self._answer.whole(), media_type="application/json")(scope, receive, send)
            return
        async with aclosing(self._answer.chunks()) as chunks:
            first = await anext(chunks)  # Until then, an error can still have its own status.
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await _send_event(send, first)
            await _send_rest(send, chunks)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def _send_rest(send: Send, chunks: AsyncGenerator[Json, None]) -> None:
    try:
        async for chunk in chunks:
            await _send_event(send, chunk)
    except ClientError as error:
        await _send_event(send, error_body(from_client(error)))


async def _send_event(send: Send, event: Json) -> None:
    """In ASCII, because some clients would take a U+2028 for the end of the line."""
    await send({"type": "http.response.body", "body": f"data: {json.dumps(event)}\n\n".encode(), "more_body": True})
