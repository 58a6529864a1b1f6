"""The gateway as an ASGI app."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from longrein.gateway.admin_routes import admin_router
from longrein.gateway.completion import Gateway
from longrein.gateway.http_response import json_response
from longrein.gateway.model_routes import model_routes
from longrein.gateway.protocols.openai import error_body
from longrein.gateway.request_body import status_of
from longrein.types.errors import LongreinError, RequestError


def create_app(gateway: Gateway, *, admin_key: str | None, any_key: bool = False) -> FastAPI:
    """Make the app.

    With no `admin_key` it has the model's routes alone, as a sandbox sees it. `any_key` lets a program on this machine
    call those without an episode's key.
    """
    app = FastAPI(openapi_url=None)
    app.add_exception_handler(LongreinError, _error_response)
    app.add_exception_handler(HTTPException, _error_response)
    app.routes.extend(model_routes(gateway, any_key=any_key))
    if admin_key is None:
        return app
    app.include_router(admin_router(gateway, admin_key))
    gateway.metrics.episodes.set_function(lambda: len(gateway.episodes.live))

    @app.get("/health")
    async def health() -> Response:
        """Report that the gateway is up. It needs no key."""
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        """Report the gateway's counters for Prometheus. It needs no key."""
        return Response(generate_latest(gateway.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(f"{error.detail}: {request.method} {request.url.path}", status=error.status_code)
    assert isinstance(error, LongreinError)
    return json_response(error_body(error), status_of(error))
