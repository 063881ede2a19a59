"""What every HTTP port does with a request before its own routes see it, and for as long as they work on it."""

import json
import zlib
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triton_ssd.serve.door.keys import Keys
from triton_ssd.serve.door.limits import MAX_BODY_BYTES, Budget, Claim, Refusal, invalid
from triton_ssd.serve.door.outbox import Backlog, Outbox

_PIECE_BYTES = 2**16
_MARK_BYTES = 32  # about what each comma or bracket of JSON costs once it is parsed
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


@dataclass(frozen=True)
class HttpPort:
    app: ASGIApp  # It gets the whole body in one message, and is cancelled when its client leaves.
    is_open: Callable[[Request], bool]  # whether it needs no key. Then it comes without its body.
    locked: tuple[HTTPStatus, str]  # the refusal without the key
    error_body: Callable[[Refusal], object]
    headers: Callable[[Request], dict[str, str]] = lambda _: {}  # for any response. The app finds them in its `state`.

    def response(self, refusal: Refusal) -> Response:
        headers = refusal.headers | (
            {"www-authenticate": "Bearer"} if refusal.status == HTTPStatus.UNAUTHORIZED else {}
        )
        return Response(json.dumps(self.error_body(refusal)), refusal.status, headers, "application/json")


class Guard:
    def __init__(self, port: HttpPort, keys: Keys, budget: Budget, backlog: Backlog) -> None:
        self._port, self._keys, self._budget, self._backlog = port, keys, budget, backlog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        is_open, request.state.response_headers = self._port.is_open(request), self._port.headers(request)
        try:
            tenant = self._keys.tenant(request.headers)
            if tenant is None and not is_open:
                raise Refusal(*self._port.locked)
            request.state.tenant = tenant or ""
            with closing(Claim(self._budget)) as claim:
                await self._answer(scope, await _read(request, None if is_open else claim), receive, send)
        except Refusal as refusal:
            scope["state"]["refuse"](refusal.of(scope["path"], request.state.response_headers))
        except ClientDisconnect:
            pass

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        outbox: Outbox[Message] = Outbox(self._backlog)

        async def whole_body() -> Message:
            return {"type": "http.request", "body": body}

        async def put(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = ((name.encode(), value.encode()) for name, value in scope["state"]["response_headers"].items())
                message = {**message, "headers": [*message.get("headers", ()), *own]}
            outbox.put(message, len(message.get("body", b"")))

        async def work() -> None:
            await self._port.app(scope, whole_body, put)

        await outbox.relay(work(), partial(_send_in_pieces, send), _left(receive))


async def _read(request: Request, claim: Claim | None) -> bytes:
    """Without a claim, the body is only measured."""
    _check_size(int(request.headers.get("content-length", 0)))
    body, sent, size, inflater = bytearray(), 0, 0, _inflater(request.headers)
    async for data in request.stream():
        _check_size(sent := sent + len(data))
        plain = _inflated(inflater, data, MAX_BODY_BYTES + 1 - size) if inflater else data
        _check_size(size := size + len(plain))
        if claim:
            claim.grow(len(plain) + _MARK_BYTES * sum(map(plain.count, b",[{")))
            body += plain
    if inflater and sent and (not inflater.eof or inflater.unused_data):
        raise invalid("the body is not one whole compressed stream")
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body is over the limit of {MAX_BODY_BYTES} bytes")


def _inflater(headers: Headers) -> "zlib._Decompress | None":
    encoding = ", ".join(headers.getlist("content-encoding")).lower()
    if encoding not in ("", "identity", "gzip", "deflate"):
        message = f"content-encoding: expected gzip, deflate or none, not {encoding!r:.60}"
        raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
    return zlib.decompressobj(_GZIP_OR_ZLIB) if encoding in ("gzip", "deflate") else None


def _inflated(inflater: "zlib._Decompress", data: bytes, most: int) -> bytes:
    try:
        return inflater.decompress(data, most)
    except zlib.error as error:
        raise invalid(f"the body cannot be decompressed: {error}") from error


async def _send_in_pieces(send: Send, message: Message) -> None:
    """Or a large body would move whole from the outbox, where it is counted, to the connection's buffer."""
    body = message.get("body", b"")
    last = max(0, len(body) - 1) // _PIECE_BYTES * _PIECE_BYTES
    for start in range(0, last, _PIECE_BYTES):
        await send({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
    await send({**message, "body": body[last:]} if last else message)


async def _left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
