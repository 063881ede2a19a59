"""What every HTTP port does with a request before its own routes see it, and for as long as they work on it."""

import asyncio
import json
import re
import zlib
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triton_ssd.serve.door.access import OTHER_ROUTE, Access, AccessLog
from triton_ssd.serve.door.keys import Keys
from triton_ssd.serve.door.limits import MAX_BODY_BYTES, Budget, Claim, Refusal, invalid
from triton_ssd.serve.door.outbox import Backlog, Outbox
from triton_ssd.serve.door.structure import parsed_size

_ID_HEADER = "x-request-id"
_PIECE_BYTES = 2**16
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_WEB_SCHEMES = ("http", "https", "ipfs", "ipns")
_TAURI_ON_WINDOWS = ("http://tauri.localhost", "https://tauri.localhost")


@dataclass(frozen=True)
class HttpPort:
    app: ASGIApp  # It gets the whole body in one message, and is cancelled when its client leaves.
    is_open: Callable[[Request], bool]  # whether a request needs no key. The app gets such a one without its body.
    locked: tuple[HTTPStatus, str]  # the refusal of a request that lacks the key
    error_body: Callable[[Refusal], object]
    headers: Callable[[Request], dict[str, str]] = lambda _: {}  # for any response. The app finds them in its `state`.
    routes: Sequence[str] = ()  # as Starlette writes them, such as /v1/models/{name:path}
    fields: Container[str] = ()  # the names in its bodies that the log may quote

    def route(self, path: str) -> str:
        return next((route for route, pattern in self._patterns.items() if pattern.match(path)), OTHER_ROUTE)

    @cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        return {route: compile_path(route)[0] for route in self.routes}

    def response(self, refusal: Refusal) -> Response:
        headers = dict(refusal.headers)
        if refusal.status == HTTPStatus.UNAUTHORIZED:
            headers["www-authenticate"] = "Bearer"
        return Response(json.dumps(self.error_body(refusal)), refusal.status, headers, "application/json")


@dataclass(frozen=True)
class Middleware:
    """It wraps a port's app, which finds `tenant`, `response_headers` and `access` in the scope's `state`."""

    port: HttpPort
    keys: Keys
    origins: Sequence[str]
    budget: Budget
    backlog: Backlog
    log: AccessLog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, state = Request(scope, receive), scope["state"]
        is_open, headers = self.port.is_open(request), self.port.headers(request)
        request_id = headers.get(_ID_HEADER) or request.headers.get(_ID_HEADER, "")
        client = request.client.host if request.client else ""
        access = Access(self.port.route(scope["path"]), client, request_id, is_open, self.port.fields)
        state.update(response_headers=headers, access=access)
        try:
            _check_origin(request.headers, self.origins)
            tenant = self.keys.tenant(request.headers)
            if tenant is None and not is_open:
                raise Refusal(*self.port.locked)
            state["tenant"] = tenant or ""
            with closing(Claim(self.budget)) as claim:
                await self._answer(scope, await _read_body(request, None if is_open else claim), receive, send)
        except Refusal as refusal:
            state["refuse"](refusal.of(scope["path"], headers))
        except ClientDisconnect:
            pass
        except Exception:
            access.failed(HTTPStatus.INTERNAL_SERVER_ERROR, "")
            raise
        finally:
            if sent := state.get("refusal"):  # The connection may have sent one of its own.
                access.failed(sent.status, str(sent))
            self.log.add(access)

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        outbox: Outbox[Message] = Outbox(self.backlog)
        state, status = scope["state"], HTTPStatus.OK

        async def whole_body() -> Message:
            return {"type": "http.request", "body": body}

        async def put(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                own = ((name.encode(), value.encode()) for name, value in state["response_headers"].items())
                message = {**message, "headers": [*message.get("headers", ()), *own]}
                status = message["status"]
            elif not message.get("more_body"):
                state["access"].answered(status)
            outbox.put(message, len(message.get("body", b"")))

        work = self.port.app(scope, whole_body, put)
        await outbox.relay(work, partial(_send_in_pieces, send), _disconnected(receive))


def _check_origin(headers: Headers, allowed: Container[str]) -> None:
    """Keeps web pages out. A browser lets any page send a POST to any address, loopback included, but names its origin.

    `Host` has no say: a page can point its own name at this machine, and a proxy may send any name.
    """
    for origin in headers.getlist("origin"):
        if not ("*" in allowed or origin in allowed or _is_installed_program(origin)):
            message = f"origin: {origin!r:.100} is not among the server's --allowed-origins"
            raise Refusal(HTTPStatus.FORBIDDEN, message)


def _is_installed_program(origin: str) -> bool:
    """Desktop programs have schemes of their own, such as app://. Any page can have the origin `null`."""
    scheme, separator, _ = origin.lower().partition("://")
    return origin in _TAURI_ON_WINDOWS or (bool(separator) and scheme not in _WEB_SCHEMES)


async def _read_body(request: Request, claim: Claim | None) -> bytes:
    """Without a claim, the body is only measured."""
    _check_size(int(request.headers.get("content-length", 0)))
    body, inflater = bytearray(), _inflater(request.headers)
    sent = size = 0  # before and after decompression
    async for data in request.stream():
        sent += len(data)
        _check_size(sent)
        for plain in _inflated(inflater, data) if inflater else [data]:
            size += len(plain)
            _check_size(size)
            if claim:
                claim.grow(parsed_size(plain))
                body += plain
            if inflater:  # A few kilobytes can hold megabytes, so other clients get a turn after each piece.
                await asyncio.sleep(0)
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


def _inflated(inflater: "zlib._Decompress", data: bytes) -> Iterator[bytes]:
    try:
        while piece := inflater.decompress(data, _PIECE_BYTES):
            yield piece
            data = b"" if inflater.eof else inflater.unconsumed_tail
    except zlib.error as error:
        raise invalid(f"the body cannot be decompressed: {error}") from error


async def _send_in_pieces(send: Send, message: Message) -> None:
    """Sent whole, a large body would move from the outbox, where it is counted, to the connection's buffer."""
    body = message.get("body", b"")
    last = max(0, len(body) - 1) // _PIECE_BYTES * _PIECE_BYTES
    for start in range(0, last, _PIECE_BYTES):
        await send({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
    await send({**message, "body": body[last:]} if last else message)


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
