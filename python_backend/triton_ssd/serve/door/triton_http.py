"""Triton's HTTP and metrics ports. Triton gets each request written anew, with only what it is known to read."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus

import aiohttp
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from triton_ssd.api.tensors import GENERATING, TICKET
from triton_ssd.serve.door.bodies import control_fields, generate_fields, infer_header
from triton_ssd.serve.door.guard import HttpPort
from triton_ssd.serve.door.limits import Refusal, invalid, status_of
from triton_ssd.serve.door.link import FindLink, new_ticket
from triton_ssd.serve.door.offload import convert
from triton_ssd.serve.door.structure import read_object
from triton_ssd.serve.door.tensors import declared_inputs
from triton_ssd.serve.triton.flags import Forwarding
from triton_ssd_client.keys import KEY_HEADER

CLOSED_API = "the shared-memory API is restricted on this server"

_MODEL = r"/v2/models/(?P<model>[^/]+)(?:/versions/[0-9]+)?"
_HEALTH = re.compile(rf"/v2/health/(?:live|ready)|{_MODEL}/ready")
_INFERENCE = re.compile(rf"{_MODEL}/(?P<route>infer|generate|generate_stream)")
_SHARED_MEMORY = re.compile(r"/v2/(?:system|cuda)sharedmemory/.*")
_PLAIN_PATH = re.compile(r"(?:/\w[\w.:@+=,~-]{0,255}){1,8}/?", re.ASCII)  # which no two parsers read differently
_JSON_LENGTH = "inference-header-content-length"
_RESPONSE_HEADERS = (b"content-type", b"content-length", _JSON_LENGTH.encode())
_LOCKED = HTTPStatus.FORBIDDEN, f"This API is restricted, expecting header '{KEY_HEADER}'"


@dataclass(frozen=True)
class _Call:
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    model: str = ""
    ticket: str = ""


def http_port(link: FindLink, forwarding: Forwarding) -> HttpPort:
    return HttpPort(
        _Proxy("http", link, forwarding),
        lambda request: bool(_HEALTH.fullmatch(request.scope["path"])),
        _LOCKED,
        _error,
    )


def metrics_port(link: FindLink) -> HttpPort:
    return HttpPort(_Proxy("metrics", link, Forwarding()), lambda request: True, _LOCKED, _error)


def _error(refusal: Refusal) -> object:
    return {"error": refusal.tagged}


class _Proxy:
    def __init__(self, port: str, link: FindLink, forwarding: Forwarding) -> None:
        self._port, self._link, self._forwarding = port, link, forwarding

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, method, path = Request(scope, receive), scope["method"], scope["path"]
        self._check_route(method, path)
        call = _Call()
        if method == "POST":
            body, length = await request.body(), request.headers.get(_JSON_LENGTH)
            call = await convert(len(body), self._checked, path, body, length, request.state.tenant)
        headers = dict(self._forwarding.of(request.headers.items())) | call.headers
        headers["content-type"] = "application/json"  # Typed as a form, a large body overflows Triton's stack.

        async def take(response: aiohttp.ClientResponse) -> None:
            await _relay(response, send, generates=call.model in GENERATING)

        await self._link(call.model).http(self._port, method, path, headers, call.body, take, call.ticket)

    def _check_route(self, method: str, path: str) -> None:
        if not _PLAIN_PATH.fullmatch(path):
            raise Refusal(HTTPStatus.NOT_FOUND, "Not Found")
        if method not in ("GET", "POST"):
            raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "Method Not Allowed")
        if _SHARED_MEMORY.fullmatch(path) and not self._forwarding.shared_memory:
            raise Refusal(HTTPStatus.FORBIDDEN, CLOSED_API)

    def _checked(self, path: str, body: bytes, json_length: str | None, tenant: str) -> _Call:
        if not (inference := _INFERENCE.fullmatch(path)):
            return _Call(_as_json(control_fields(read_object(body or b"{}"))))
        model = inference["model"]
        inputs = declared_inputs(model, self._forwarding.other_models)
        if inference["route"] == "infer":
            length = _length_within(body, json_length)
            fields, binary = read_object(body[:length]), body[length:]
            header = infer_header(fields, binary, inputs) if inputs else _as_json(fields)
            return _Call(header + binary, {_JSON_LENGTH: str(len(header))})
        fields, ticket = read_object(body), new_ticket(model, tenant)
        fields = generate_fields(fields, inputs) if inputs else fields
        return _Call(_as_json(fields | {TICKET: ticket} if ticket else fields), model=model, ticket=ticket)


def _length_within(body: bytes, json_length: str | None) -> int:
    if json_length is None:
        return len(body)
    if not re.fullmatch("[0-9]{1,9}", json_length) or int(json_length) > len(body):
        raise invalid(f"{_JSON_LENGTH}: expected a length within the body, not {json_length!r:.60}")
    return int(json_length)


def _as_json(fields: object) -> bytes:
    try:
        return json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
    except ValueError as error:
        raise invalid(f"the body is not valid JSON: {error}") from error


async def _whole_events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """A long one arrives in pieces, which the outbox would count as a client that falls behind."""
    held = bytearray()
    async for data in response.content.iter_any():
        held += data
        if (end := held.rfind(b"\n\n", max(0, len(held) - len(data) - 1))) >= 0:
            yield bytes(held[: end + 2])
            del held[: end + 2]
    if held:
        yield bytes(held)


async def _relay(response: aiohttp.ClientResponse, send: Send, generates: bool) -> None:
    """Only events go on as they come. A whole answer is one item of the outbox, however long it is."""
    status, events = response.status, response.ok and response.content_type == "text/event-stream"
    rest = b"" if events else await response.read()
    if generates and status == HTTPStatus.BAD_REQUEST:
        with suppress(ValueError, KeyError):
            status = status_of(json.loads(rest.removeprefix(b"data:"))["error"])
    headers = [(name.lower(), value) for name, value in response.raw_headers if name.lower() in _RESPONSE_HEADERS]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    if events:
        async for data in _whole_events(response):
            await send({"type": "http.response.body", "body": data, "more_body": True})
    await send({"type": "http.response.body", "body": rest})
