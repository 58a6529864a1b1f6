"""Middleware for vLLM, whose own key leaves the routes that change weights open. It runs in vLLM's environment."""

import hmac
import os
from typing import Any

from starlette.responses import JSONResponse


class RequireKey:
    def __init__(self, app: Any) -> None:
        self._app, self._header = app, f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        allowed = scope["type"] == "lifespan" or hmac.compare_digest(given, self._header)
        await (self._app if allowed else JSONResponse({"error": "Unauthorized"}, 401))(scope, receive, send)
