"""Triton's HTTP and metrics ports. Triton gets each request written anew, with only what it is known to read."""

import json
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from http import HTTPStatus

import aiohttp
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from triton_ssd.api.cancellation import new_ticket
from triton_ssd.api.tensors import GENERATING, REQUEST_ID, TICKET
from triton_ssd.serve.door.access import Access
from triton_ssd.serve.door.bodies import control_fields, generate_fields, infer_header
from triton_ssd.serve.door.limits import Refusal, invalid, status_of, unavailable
from triton_ssd.serve.door.link import FindLink
from triton_ssd.serve.door.middleware import HttpPort
from triton_ssd.serve.door.offload import LARGE_BYTES, convert
from triton_ssd.serve.door.structure import parsed_size, read_object, write_json
from triton_ssd.serve.door.tensors import declared_inputs
from triton_ssd.serve.health import Health
from triton_ssd.serve.triton.flags import Forwarding
from triton_ssd_client.keys import KEY_HEADER

CLOSED_API = "the shared-memory API is restricted on this server"

_MODEL = r"/v2/models/(?P<model>[^/]+)(?:/versions/[0-9]+)?"
_READINESS = re.compile(rf"/v2/health/ready|{_MODEL}/ready")
_HEALTH = re.compile(rf"/v2/health/live|{_READINESS.pattern}")
_INFERENCE = re.compile(rf"{_MODEL}/(?P<route>infer|generate|generate_stream)")
_SHARED_MEMORY = re.compile(r"/v2/(?:system|cuda)sharedmemory/.*")
_PLAIN_PATH = re.compile(r"(?:/\w[\w.:@+=,~-]{0,255}){1,8}/?", re.ASCII)  # which no two parsers read differently
_ROUTES = (
    *(f"/v2{path}" for path in ("", "/health/live", "/health/ready", "/logging", "/trace/setting", "/models/stats")),
    *(f"/v2/repository/{path}" for path in ("index", "models/{model}/load", "models/{model}/unload")),
    *(
        f"/v2/models/{model}{path}"
        for model in ("{model}", "{model}/versions/{version}")
        for path in ("", "/ready", "/config", "/stats", "/trace/setting", "/infer", "/generate", "/generate_stream")
    ),
)
_ERROR_EVENT = b'data: {"error"'  # No text can hold this, since its quotes would be escaped.
_JSON_LENGTH = "inference-header-content-length"
_RESPONSE_HEADERS = (b"content-type", b"content-length", _JSON_LENGTH.encode())
_LOCKED = HTTPStatus.FORBIDDEN, f"This API is restricted, expecting header '{KEY_HEADER}'"


@dataclass(frozen=True)
class _Call:
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    model: str = ""
    ticket: str = ""


def http_port(link: FindLink, health: Callable[[], Health], forwarding: Forwarding) -> HttpPort:
    def is_open(request: Request) -> bool:
        return bool(_HEALTH.fullmatch(request.scope["path"]))

    return HttpPort(_Proxy(link, health, forwarding), is_open, _LOCKED, _error, routes=_ROUTES)


def metrics_port(link: FindLink, own_metrics: Callable[[], bytes]) -> HttpPort:
    """The door's own metrics follow Triton's."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        async def take(response: aiohttp.ClientResponse) -> None:
            body = await response.read() + (own_metrics() if response.ok else b"")
            await Response(body, response.status, media_type=response.headers.get("content-type"))(scope, receive, send)

        _check_route(scope["method"], scope["path"])
        await link("").http("metrics", scope["method"], scope["path"], {}, b"", take)

    return HttpPort(app, lambda request: True, _LOCKED, _error, routes=["/metrics"])


def _error(refusal: Refusal) -> object:
    return {"error": refusal.tagged}


@dataclass(frozen=True)
class _Proxy:
    link: FindLink
    health: Callable[[], Health]
    forwarding: Forwarding

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        _check_route(scope["method"], path)
        if _SHARED_MEMORY.fullmatch(path) and not self.forwarding.shared_memory:
            raise Refusal(HTTPStatus.FORBIDDEN, CLOSED_API)
        if probe := _READINESS.fullmatch(path):
            health = self.health()
            if (ready := health.is_ready(probe["model"] or "")) is False:
                raise unavailable(f"the server's status is {health.state}")
            if ready:
                await Response()(scope, receive, send)
                return
        await self._forward(Request(scope, receive), send)

    async def _forward(self, request: Request, send: Send) -> None:
        call = _Call()
        if request.method == "POST":
            body = await request.body()
            size = len(body) if len(body) > LARGE_BYTES else parsed_size(body)
            call = await convert(size, self._checked, request, body)
        headers = dict(self.forwarding.select(request.headers.items())) | call.headers
        headers["content-type"] = "application/json"  # Typed as a form, a large body overflows Triton's stack.

        async def take(response: aiohttp.ClientResponse) -> None:
            await _relay(response, send, request.state.access, generates=call.model in GENERATING)

        link = self.link(call.model)
        await link.http("http", request.method, request.scope["path"], headers, call.body, take, call.ticket)

    def _checked(self, request: Request, body: bytes) -> _Call:
        if not (inference := _INFERENCE.fullmatch(request.scope["path"])):
            return _Call(_as_json(control_fields(read_object(body or b"{}"))))
        model, takes_tensors = inference["model"], inference["route"] == "infer"
        inputs = declared_inputs(model, self.forwarding.other_models)
        length = _length_within(body, request.headers.get(_JSON_LENGTH) if takes_tensors else None)
        fields, binary = read_object(body[:length]), body[length:]
        if isinstance(label := fields.get(REQUEST_ID), str):
            request.state.access.request_id = label
        if takes_tensors:
            header = infer_header(fields, binary, inputs) if inputs else _as_json(fields)
            return _Call(header + binary, {_JSON_LENGTH: str(len(header))})
        fields = generate_fields(fields, inputs) if inputs else fields
        if model not in GENERATING:
            return _Call(_as_json(fields), model=model)
        ticket = new_ticket(request.state.tenant)
        return _Call(_as_json(fields | {TICKET: ticket}), model=model, ticket=ticket)


def _check_route(method: str, path: str) -> None:
    if not _PLAIN_PATH.fullmatch(path):
        raise Refusal(HTTPStatus.NOT_FOUND, "Not Found")
    if method not in ("GET", "POST"):
        raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "Method Not Allowed")


def _length_within(body: bytes, json_length: str | None) -> int:
    if json_length is None:
        return len(body)
    if not re.fullmatch("[0-9]{1,9}", json_length) or int(json_length) > len(body):
        raise invalid(f"{_JSON_LENGTH}: expected a length within the body, not {json_length!r:.60}")
    return int(json_length)


def _as_json(fields: object) -> bytes:
    try:
        return write_json(fields, allow_nan=False).encode()
    except ValueError as error:
        raise invalid(f"the body is not valid JSON: {error}") from error


async def _whole_events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """A long event arrives in pieces, which the outbox would count as a client that falls behind."""
    held = bytearray()
    async for data in response.content.iter_any():
        held += data
        if (end := held.rfind(b"\n\n", max(0, len(held) - len(data) - 1))) >= 0:
            yield bytes(held[: end + 2])
            del held[: end + 2]
    if held:
        yield bytes(held)


async def _relay(response: aiohttp.ClientResponse, send: Send, access: Access, generates: bool) -> None:
    """Only events go on as they come. A whole answer is one item of the outbox, however long it is."""
    status = response.status
    events = response.ok and response.content_type == "text/event-stream"
    rest = b"" if events else await response.read()
    if not response.ok and (error := _error_in(rest)):
        if generates and status == HTTPStatus.BAD_REQUEST:
            status = status_of(error)
        access.failed(status, error)
    headers = [(name.lower(), value) for name, value in response.raw_headers if name.lower() in _RESPONSE_HEADERS]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    if events:
        async for data in _whole_events(response):
            if (start := data.rfind(_ERROR_EVENT)) >= 0 and (error := _error_in(data[start:])):
                access.failed(status_of(error), error)
            await send({"type": "http.response.body", "body": data, "more_body": True})
    await send({"type": "http.response.body", "body": rest})


def _error_in(data: bytes) -> str:
    """The message in a body or an event, or else an empty string."""
    try:
        return str(json.loads(data.removeprefix(b"data:"))["error"])
    except (ValueError, KeyError):
        return ""
