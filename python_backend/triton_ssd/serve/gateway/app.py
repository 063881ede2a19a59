"""The gateway's routes."""

import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Protocol

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from triton_ssd.config.settings import Settings
from triton_ssd.serve.door.guard import HttpPort
from triton_ssd.serve.door.limits import Refusal
from triton_ssd.serve.gateway.answers import Answer
from triton_ssd.serve.gateway.bodies import ChatBody, CompletionBody
from triton_ssd.serve.gateway.errors import ApiError, error_body, from_client
from triton_ssd.serve.gateway.responding import AnswerResponse
from triton_ssd.serve.gateway.shapes import Json
from triton_ssd.serve.gateway.upstream import Upstream, model_name
from triton_ssd.serve.health import Health
from triton_ssd_client import ClientError

_LOCKED = HTTPStatus.UNAUTHORIZED, "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"


class Service(Protocol):
    """Both change as `serve` loads, drains and restarts Triton."""

    @property
    def health(self) -> Callable[[], Health]: ...

    @property
    def upstream(self) -> Upstream | None: ...


def openai_port(settings: Settings, service: Service) -> HttpPort:
    app = FastAPI(openapi_url=None)
    for kind in (Refusal, ClientError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> JSONResponse:
        now = service.health()
        status = HTTPStatus.OK if now.wants_requests else HTTPStatus.SERVICE_UNAVAILABLE
        return JSONResponse({"status": now.state, "reason": now.reason}, status)

    @app.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        """For a probe that kills on failure, as it must not while the server loads or drains."""
        return Response()

    app.include_router(_Api(settings, service).router)
    return HttpPort(app, ("/health", "/health/live").__contains__, _LOCKED, error_body)


class _Api:
    def __init__(self, settings: Settings, service: Service) -> None:
        self._settings, self._service = settings, service
        self._model = {
            "id": model_name(settings),
            "object": "model",
            "created": int(time.time()),
            "owned_by": "triton-ssd",
        }
        self.router = router = APIRouter(prefix="/v1")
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
        return self._answer(ChatBody.parse(await request.body()))

    async def _complete(self, request: Request) -> Response:
        return self._answer(CompletionBody.parse(await request.body()))

    def _answer(self, body: ChatBody | CompletionBody) -> Response:
        self._check_model(body.model)
        health, upstream = self._service.health(), self._service.upstream
        if not (health.takes_requests and upstream):
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, f"the server's status is {health.state}; try again later")
        return AnswerResponse(Answer(body, upstream), body.stream)

    def _check_model(self, name: str | None) -> None:
        if name and (served := self._settings.served_model_name) not in (None, name):
            message = f"the model {name!r:.100} does not exist; this server has {served}"
            raise ApiError(HTTPStatus.NOT_FOUND, message, "model", "model_not_found")


async def _error_response(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, ClientError):
        error = from_client(error)
    elif isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
        error = ApiError(HTTPStatus(error.status_code), f"no route for {request.method} here; this server has {routes}")
    elif not isinstance(error, Refusal):
        error = ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, f"the gateway failed: {type(error).__name__}")
    return JSONResponse(error_body(error), error.status)
