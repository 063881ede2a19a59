"""The gateway's routes."""

import secrets
import time
from http import HTTPStatus
from typing import Protocol

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from triton_ssd.deploy.health import Health
from triton_ssd.deploy.settings import Settings
from triton_ssd.gateway.answers import Answer
from triton_ssd.gateway.bodies import ChatBody, CompletionBody
from triton_ssd.gateway.errors import ApiError, from_client
from triton_ssd.gateway.responding import AnswerResponse
from triton_ssd.gateway.shapes import Json
from triton_ssd.gateway.upstream import Upstream, model_name
from triton_ssd_client import ClientError

MAX_BODY_BYTES = 2**23  # room for the longest prompt, with every character escaped


class Service(Protocol):
    """Both change as `serve` loads, drains and restarts Triton."""

    @property
    def health(self) -> Health: ...

    @property
    def upstream(self) -> Upstream | None: ...


def create_app(settings: Settings, service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, ClientError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> JSONResponse:
        now = service.health
        status = HTTPStatus.OK if now.wants_requests else HTTPStatus.SERVICE_UNAVAILABLE
        return JSONResponse({"status": now.state, "reason": now.reason}, status)

    @app.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        """For a probe that kills on failure, as it must not while the server loads or drains."""
        return Response()

    app.include_router(_Api(settings, service).router)
    return app


class _Api:
    def __init__(self, settings: Settings, service: Service) -> None:
        self._settings, self._service = settings, service
        self._model = {
            "id": model_name(settings),
            "object": "model",
            "created": int(time.time()),
            "owned_by": "triton-ssd",
        }
        self.router = router = APIRouter(prefix="/v1", dependencies=[Depends(self._check_key)])
        router.get("/models")(self._models)
        router.get("/models/{name:path}")(self._one_model)
        router.post("/chat/completions")(self._chat)
        router.post("/completions")(self._complete)

    async def _models(self) -> Json:
        return {"object": "list", "data": [self._model]}

    async def _one_model(self, name: str) -> Json:
        self._check_model(name)
        return self._model

    async def _chat(self, request: Request) -> Response:
        return self._answer(ChatBody.parse(await _read(request)))

    async def _complete(self, request: Request) -> Response:
        return self._answer(CompletionBody.parse(await _read(request)))

    def _answer(self, body: ChatBody | CompletionBody) -> Response:
        self._check_model(body.model)
        health, upstream = self._service.health, self._service.upstream
        if not (health.takes_requests and upstream):
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, f"the server's status is {health.state}; try again later")
        return AnswerResponse(Answer(body, upstream), body.stream)

    def _check_model(self, name: str | None) -> None:
        if name and (served := self._settings.served_model_name) not in (None, name):
            message = f"the model {name!r:.100} does not exist; this server has {served}"
            raise ApiError(HTTPStatus.NOT_FOUND, message, "model", "model_not_found")

    async def _check_key(self, request: Request) -> None:
        scheme, _, shown = request.headers.get("authorization", "").partition(" ")
        key = self._settings.api_key
        if key and not (scheme.lower() == "bearer" and secrets.compare_digest(shown.strip().encode(), key.encode())):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise ApiError(HTTPStatus.UNAUTHORIZED, message, code="invalid_api_key")


async def _read(request: Request) -> bytes:
    body, announced = bytearray(), int(request.headers.get("content-length", 0))
    if announced <= MAX_BODY_BYTES:
        async for data in request.stream():
            body += data
            if len(body) > MAX_BODY_BYTES:
                break
    if max(announced, len(body)) > MAX_BODY_BYTES:
        raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body is over the limit of {MAX_BODY_BYTES} bytes")
    return bytes(body)


async def _error_response(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, ClientError):
        error = from_client(error)
    elif isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
        error = ApiError(HTTPStatus(error.status_code), f"no route for {request.method} here; this server has {routes}")
    elif not isinstance(error, ApiError):
        error = ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, f"the gateway failed: {type(error).__name__}")
    headers = {"WWW-Authenticate": "Bearer"} if error.status == HTTPStatus.UNAUTHORIZED else None
    return JSONResponse(error.body, error.status, headers)
