"""The gateway's routes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any, Protocol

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
from triton_ssd.serve.gateway.responding import Answer, StreamResponse, WholeAnswer, whole_response
from triton_ssd.serve.gateway.responses.answer import ResponsesAnswer
from triton_ssd.serve.gateway.responses.body import ResponsesBody
from triton_ssd.serve.gateway.responses.memory import ItemMemory
from triton_ssd.serve.gateway.shapes import GeneratingBody, Json, JsonBody
from triton_ssd.serve.gateway.tokens import DetokenizeAnswer, DetokenizeBody, TokenizeAnswer, TokenizeBody
from triton_ssd.serve.gateway.upstream import Upstream, model_name
from triton_ssd.serve.health import Health

_LOCKED = HTTPStatus.UNAUTHORIZED, "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"

# By path, the body that a POST has.
_GENERATING: dict[str, type[GeneratingBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    ANTHROPIC_ROUTES: MessagesBody,
}
_TOKENIZING: dict[str, type[JsonBody]] = {
    f"{ANTHROPIC_ROUTES}/count_tokens": CountBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
_ROUTES = ", ".join([*(f"POST {path}" for path in (*_GENERATING, *_TOKENIZING)), "GET /v1/models", "GET /health"])


class Service(Protocol):
    """Both change as `serve` loads, drains and restarts Triton."""

    @property
    def health(self) -> Callable[[], Health]: ...

    @property
    def upstream(self) -> Upstream | None: ...


def openai_port(settings: Settings, service: Service) -> HttpPort:
    app, api = FastAPI(openapi_url=None), _Api(settings, service)
    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    app.add_api_route("/health", api.health, methods=["GET", "HEAD"])
    app.add_api_route("/health/live", _nothing, methods=["GET", "HEAD"])
    app.add_api_route("/v1/models", api.models)
    app.add_api_route("/v1/models/{name:path}", api.one_model)
    for handler, paths in ((api.generate, _GENERATING), (api.tokenize, _TOKENIZING)):
        for path in paths:
            app.add_api_route(path, handler, methods=["POST"])
    origins = settings.origins
    for path in (*_GENERATING, *_TOKENIZING, "/v1/models", "/v1/models/{name:path}") if origins else ():
        app.add_api_route(path, _nothing, methods=["OPTIONS"])

    def is_open(request: Request) -> bool:
        """A browser's preflight never has the key."""
        return request.scope["path"] in ("/health", "/health/live") or (bool(origins) and request.method == "OPTIONS")

    routes = [route.path for route in app.routes if isinstance(route, APIRoute)]
    fields = {name for kind in (*_GENERATING.values(), *_TOKENIZING.values()) for name in kind.model_fields}
    return HttpPort(app, is_open, _LOCKED, error_body, partial(response_headers, origins), routes, fields)


async def _nothing() -> Response:
    """Its headers say all. A probe that kills on failure must get this also while the server loads or drains."""
    return Response()


class _Api:
    def __init__(self, settings: Settings, service: Service) -> None:
        self._settings, self._service, self._created = settings, service, int(time.time())
        # By the kind of body, what answers it. Each translates its body as it is made, which may be on a thread.
        self._generating: dict[type[GeneratingBody], Callable[[Any, Upstream], Answer]] = {
            ChatBody: CompletionsAnswer,
            CompletionBody: CompletionsAnswer,
            ResponsesBody: partial(ResponsesAnswer, memory=ItemMemory()),
            MessagesBody: MessagesAnswer,
        }
        self._tokenizing: dict[type[JsonBody], Callable[[Any, Upstream], WholeAnswer]] = {
            CountBody: CountAnswer,
            TokenizeBody: TokenizeAnswer,
            DetokenizeBody: DetokenizeAnswer,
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
        model = {
            "id": model_name(self._settings),
            "object": "model",
            "created": self._created,
            "owned_by": "triton-ssd",
        }
        return model | {"max_model_len": self._service.upstream and self._service.upstream.max_context}

    async def generate(self, request: Request) -> Response:
        data = await request.body()
        body = await convert(len(data), _GENERATING[request.scope["route"].path].parse, data)
        admission: asyncio.Future[int] = asyncio.Future()
        upstream = replace(self._upstream(request, body), on_admission=admission.set_result if body.stream else None)
        answer = await convert(_translated_size(data, body), self._generating[type(body)], body, upstream)
        return StreamResponse(answer, admission) if body.stream else await whole_response(answer)

    async def tokenize(self, request: Request) -> Response:
        data = await request.body()
        body = await convert(len(data), _TOKENIZING[request.scope["route"].path].parse, data)
        upstream = self._upstream(request, body)
        answer = await convert(_translated_size(data, body), self._tokenizing[type(body)], body, upstream)
        return await whole_response(answer)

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


async def _error_response(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        message = f"no route for {request.method} {request.scope['path']!r:.200}; this server has {_ROUTES}"
        error = ApiError(HTTPStatus(error.status_code), message)
    elif not isinstance(error, Refusal):
        error = ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, f"the gateway failed: {type(error).__name__}")
    request.state.access.failed(error.status, str(error))
    return JSONResponse(error_body(error.of(request.scope["path"], request.state.response_headers)), error.status)
