"""The HTTP routes of the gateway and of a live run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import MagicMock

from longrein.gateway.app import create_app
from longrein.orchestrator.monitoring.control_routes import control_app
from scripts.manual import markdown


@dataclass(frozen=True, kw_only=True)
class HttpRoute:
    """One method of one path."""

    method: str
    path: str
    meaning: str


def routes_by_server() -> dict[str, list[HttpRoute]]:
    """Return each server's routes. The apps are only listed and never called, so they get stand-ins for their parts."""
    apps = {
        "The gateway": create_app(MagicMock(), admin_key="key"),
        "A live run": control_app(MagicMock(), MagicMock(), MagicMock()),
    }
    return {title: list(_routes_of(app)) for title, app in apps.items()}


def _routes_of(router: Any) -> Iterator[HttpRoute]:
    for route in router.routes:
        if hasattr(route, "original_router"):  # FastAPI keeps an included router as one route.
            yield from _routes_of(route.original_router)
        elif not route.path.startswith("/e/"):  # The page says once that each model route is there too.
            for method in sorted(route.methods - {"HEAD"}):
                yield HttpRoute(method=method, path=route.path_format, meaning=markdown.own_docstring(route.endpoint))


def routes_page() -> str:
    """Return a table of each server's routes."""
    parts = []
    for title, routes in routes_by_server().items():
        rows = [[f"`{route.method} {route.path}`", route.meaning] for route in routes]
        parts += [f"## {title}", markdown.table(["route", "what it does"], rows)]
    return "\n\n".join(parts)
