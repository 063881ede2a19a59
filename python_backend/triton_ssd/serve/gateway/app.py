"""The gateway's routes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol, cast

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from triton_ssd.api.declaration import MAX_INPUT_BYTES
from triton_ssd.config.settings import Settings
from triton_ssd.serve.door.limits import Refusal
from triton_ssd.serve.door.middleware import HttpPort
from triton_ssd.serve.door.offload import LARGE_BYTES, convert
from triton_ssd.serve.gateway.completions.answers import CompletionsAnswer
from triton_ssd.serve.gateway.completions.bodies import ChatBody, CompletionBody
from triton_ssd.serve.gateway.errors import ANTHROPIC_ROUTES, ApiError, error_body
from triton_ssd.serve.gateway.headers import ID_HEADERS, response_headers
from triton_ssd.serve.gateway.messages.answer import CountAnswer, MessagesAnswer
from triton_ssd.serve.gateway.messages.body import CountBody, MessagesBody
from triton_ssd.serve.gateway.responding import Answer, StreamResponse, WholeAnswer
from triton_ssd.serve.gateway.responses.answer import ResponsesAnswer
from triton_ssd.serve.gateway.responses.body import ResponsesBody
from triton_ssd.serve.gateway.responses.memory import ItemMemory
from triton_ssd.serve.gateway.shapes import Json, JsonBody
from triton_ssd.serve.gateway.tokens import DetokenizeAnswer, DetokenizeBody, TokenizeAnswer, TokenizeBody
from triton_ssd.serve.gateway.upstream import Upstream, model_name
from triton_ssd.serve.health import Health

_LOCKED = HTTPStatus.UNAUTHORIZED, "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"


class _Endpoint(NamedTuple):
    body: type[JsonBody]
    answer: Callable[[Any, Upstream], WholeAnswer]  # It translates the body, which may happen on a thread.
    may_stream: bool = True  # If so, the body is a `GeneratingBody` and the answer an `Answer`.


class Service(Protocol):
    """Its health and its upstream change as `serve` loads, drains and restarts Triton."""

    health: Callable[[], Health]
    upstream: Upstream | None


def openai_port(settings: Settings, service: Service) -> HttpPort:
    app = FastAPI(openapi_url=None)
    api = _Api(settings, service)
    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, api.error_response)
    app.add_api_route("/health", api.health, methods=["GET", "HEAD"])
    app.add_api_route("/health/live", _nothing, methods=["GET", "HEAD"])
    app.add_api_route("/v1/models", api.models)
    app.add_api_route("/v1/models/{name:path}", api.one_model)
    for path in api.endpoints:
        app.add_api_route(path, api.post, methods=["POST"])
    if origins := settings.origins:
        for path in (*api.endpoints, "/v1/models", "/v1/models/{name:path}"):
            app.add_api_route(path, _nothing, methods=["OPTIONS"])

    def is_open(request: Request) -> bool:
        """A browser's preflight never has the key."""
        return request.scope["path"] in ("/health", "/health/live") or (bool(origins) and request.method == "OPTIONS")

    routes = [route.path for route in app.routes if isinstance(route, APIRoute)]
    fields = {name for endpoint in api.endpoints.values() for name in endpoint.body.model_fields}
    return HttpPort(app, is_open, _LOCKED, error_body, partial(response_headers, origins), routes, fields)


async def _nothing() -> Response:
    """Its headers say all. A probe that kills on failure must get this also while the server loads or drains."""
    return Response()


class _Api:
    def __init__(self, settings: Settings, service: Service) -> None:
        self._settings, self._service = settings, service
        self._created = int(time.time())
        self.endpoints = {  # by path, what takes a POST
            "/v1/chat/completions": _Endpoint(ChatBody, CompletionsAnswer),
            "/v1/completions": _Endpoint(CompletionBody, CompletionsAnswer),
            "/v1/responses": _Endpoint(ResponsesBody, partial(ResponsesAnswer, memory=ItemMemory())),
            ANTHROPIC_ROUTES: _Endpoint(MessagesBody, MessagesAnswer),
            f"{ANTHROPIC_ROUTES}/count_tokens": _Endpoint(CountBody, CountAnswer, may_stream=False),
            "/tokenize": _Endpoint(TokenizeBody, TokenizeAnswer, may_stream=False),
            "/detokenize": _Endpoint(DetokenizeBody, DetokenizeAnswer, may_stream=False),
        }

    async def health(self, request: Request) -> JSONResponse:
        now = self._service.health()
        status = HTTPStatus.OK if now.wants_requests else HTTPStatus.SERVICE_UNAVAILABLE
        if not now.wants_requests:
            request.state.access.failed(status, f"the server's status is {now.state}")
        return JSONResponse({"status": now.state, "reason": now.reason}, status)

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.one_model("")]}

    async def one_model(self, name: str) -> Json:
        self._check_model(name)
        upstream = self._service.upstream
        return {
            "id": model_name(self._settings),
            "object": "model",
            "created": self._created,
            "owned_by": "triton-ssd",
            "max_model_len": upstream.max_context if upstream else None,
        }

    async def post(self, request: Request) -> Response:
        endpoint = self.endpoints[request.scope["route"].path]
        data = await request.body()
        body: Any = await convert(len(data), endpoint.body.parse, data)
        streams = endpoint.may_stream and body.stream
        admission: asyncio.Future[int] = asyncio.Future()
        upstream = replace(self._upstream(request, body), on_admission=admission.set_result if streams else None)
        answer = await convert(_translated_size(data, body), endpoint.answer, body, upstream)
        if streams:
            return StreamResponse(cast(Answer, answer), admission)
        return Response(await answer.whole(), media_type="application/json")

    async def error_response(self, request: Request, error: Exception) -> JSONResponse:
        path = request.scope["path"]
        if isinstance(error, HTTPException):
            routes = ", ".join([*(f"POST {each}" for each in self.endpoints), "GET /v1/models", "GET /health"])
            message = f"no route for {request.method} {path!r:.200}; this server has {routes}"
            error = ApiError(HTTPStatus(error.status_code), message)
        elif not isinstance(error, Refusal):
            error = ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, f"the gateway failed: {type(error).__name__}")
        request.state.access.failed(error.status, str(error))
        return JSONResponse(error_body(error.of(path, request.state.response_headers)), error.status)

    def _upstream(self, request: Request, body: JsonBody) -> Upstream:
        self._check_model(body.model)
        health, upstream = self._service.health(), self._service.upstream
        if not (health.takes_requests and upstream):
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, f"the server's status is {health.state}; try again later")
        return replace(upstream, request_id=request.state.response_headers[ID_HEADERS[0]], tenant=request.state.tenant)

    def _check_model(self, name: str | None) -> None:
        if name and (served := self._settings.served_model_name) not in (None, name):
            message = f"the model {name!r:.100} does not exist; this server has {served}"
            raise ApiError(HTTPStatus.NOT_FOUND, message, "model", "model_not_found")


def _translated_size(data: bytes, body: JsonBody) -> int:
    """A few references may stand for the longest prompt. A body that is large anyway is not searched for them."""
    return MAX_INPUT_BYTES if len(data) <= LARGE_BYTES and body.has_references() else len(data)
