"""Who may look: this machine alone, or else whoever has the key."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

from longrein.runtime.http import bearer, has_local_host, same_key

KEY_VARIABLE = "LONGREIN_VIEW_KEY"
_HEADERS = {
    # Trusted types make the browser refuse to parse any string as markup.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "private, no-cache",
}


class Guard:
    def __init__(self, key: str | None, port: int) -> None:
        self._key = key
        self._cookie = f"longrein-view-{port}"  # A host's ports share their cookies.

    async def __call__(self, request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        response = self._instead(request) or await answer(request)
        response.headers.update(_HEADERS)
        return response

    def _instead(self, request: Request) -> Response | None:
        if self._key is None:
            if has_local_host(request):
                return None
            return PlainTextResponse(
                f"Open this viewer as localhost. Under another name, it needs {KEY_VARIABLE}.", 403
            )
        if same_key(request.query_params.get("key", ""), self._key):
            response = RedirectResponse("./", 303)
            response.set_cookie(self._cookie, self._key, httponly=True)
            return response
        if any(same_key(given, self._key) for given in (bearer(request), request.cookies.get(self._cookie, ""))):
            return None
        message = "This viewer needs its key. Open the address that `longrein view` printed, which ends in ?key=..."
        return PlainTextResponse(message, 401, {"www-authenticate": "Bearer"})
