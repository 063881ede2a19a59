"""The gateway's routes."""

from collections.abc import Callable
from http import HTTPStatus

from fastapi import FastAPI
from fastapi.responses import JSONResponse

from triton_ssd.deploy.health import Health


def create_app(current_health: Callable[[], Health]) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> JSONResponse:
        now = current_health()
        status = HTTPStatus.OK if now.serves else HTTPStatus.SERVICE_UNAVAILABLE
        return JSONResponse({"status": now.state, "reason": now.reason}, status)

    return app
