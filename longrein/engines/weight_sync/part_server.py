"""The server from which engine hosts fetch one rank's parts of the last few deltas."""

import asyncio
import secrets
import socket
import threading

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from typing_extensions import override

from longrein.engines.weight_sync.base import WeightSender
from longrein.engines.weight_sync.parts import PART_GONE_STATUS, PARTS_KEPT, RankAddress
from longrein.runtime.http import bearer, listen, same_key, serving, url_of


class PartServer(WeightSender):
    """The sender that serves one rank's parts by HTTP, from a thread of its own."""

    def __init__(self, host: str) -> None:
        listener = listen(host, 0)
        self._address = RankAddress(url=url_of(listener), key=secrets.token_urlsafe(24))
        self._parts: dict[int, bytes] = {}
        """The parts by their versions' numbers, oldest first."""
        threading.Thread(target=asyncio.run, args=[self._serve(listener)], name="weight-parts", daemon=True).start()

    @override
    def address(self) -> bytes:
        return msgspec.json.encode(self._address)

    @override
    def offer(self, number: int, part: bytes) -> None:
        self._parts[number] = part
        if len(self._parts) > PARTS_KEPT:
            del self._parts[next(iter(self._parts))]

    async def _serve(self, listener: socket.socket) -> None:
        async with serving(Starlette(routes=[Route("/parts/{number:int}", self._answer)]), listener):
            await asyncio.Future()

    async def _answer(self, request: Request) -> Response:
        if not same_key(bearer(request), self._address.key):
            return Response(status_code=401)
        part = self._parts.get(request.path_params["number"])
        if part is None:
            return Response(status_code=PART_GONE_STATUS)
        return Response(part)
