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
    """The middleware that decides who may use the viewer, and adds the security headers to every response.

    With no key, only requests that name this machine as their host get through. With one, a request must carry it: in
    the address the first time, and then in a cookie or as a bearer token.
    """

    def __init__(self, key: str | None, port: int) -> None:
        self._key = key
        self._cookie = f"longrein-view-{port}"  # A host's ports share their cookies.

    async def __call__(self, request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        """Answer a request if it is allowed, and refuse it otherwise."""
        response = self._intercept(request)
        if response is None:
            response = await call_next(request)
        response.headers.update(_HEADERS)
        return response

    def _intercept(self, request: Request) -> Response | None:
        """Return a refusal or the redirect that sets the cookie, or None if the request may go on."""
        if self._key is None:
            if has_local_host(request):
                return None
            message = f"Open this viewer as localhost. Under another name, it needs {KEY_VARIABLE}."
            return PlainTextResponse(message, status_code=403)
        if same_key(request.query_params.get("key", ""), self._key):
            response = RedirectResponse("./", status_code=303)
            response.set_cookie(self._cookie, self._key, httponly=True)
            return response
        if same_key(bearer(request), self._key) or same_key(request.cookies.get(self._cookie, ""), self._key):
            return None
        message = "This viewer needs its key. Open the address that `longrein view` printed, which ends in ?key=..."
        return PlainTextResponse(message, status_code=401, headers={"www-authenticate": "Bearer"})
