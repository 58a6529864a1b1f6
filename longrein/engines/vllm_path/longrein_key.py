"""Middleware for vLLM, whose own key leaves the routes that change weights open. It runs in vLLM's environment."""

import hmac
import os
from typing import Any

from starlette.responses import JSONResponse


class RequireKey:
    """ASGI middleware that refuses every request without VLLM_API_KEY as its bearer token."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected_header = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Pass a request on if it has the key, and refuse it otherwise."""
        header = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(header, self._expected_header):
            await self._app(scope, receive, send)
        else:
            await JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
