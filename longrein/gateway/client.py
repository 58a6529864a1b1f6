"""The episode routes, from the caller's side."""

from typing import Any, TypeVar

import aiohttp
import msgspec

from longrein.types.episodes import EpisodeSettings, EpisodeStatus, Outcome
from longrein.types.errors import Fault

T = TypeVar("T")


class OpenedEpisode(msgspec.Struct, frozen=True):
    id: str
    api_key: str
    base_url: str
    max_tokens: int | None = None
    """The limit on one reply that it was opened with."""


class TurnSummary(msgspec.Struct, frozen=True):
    number: int
    completion_tokens: int
    delivered: bool
    side: bool
    reply: dict[str, Any]
    policy: str


class EpisodeState(msgspec.Struct, frozen=True):
    status: EpisodeStatus
    fault: str | None
    model_seconds: float | None
    turns: list[TurnSummary] = []
    refusal: str | None = None
    unknown_model_error: str | None = msgspec.field(default=None, name="misnamed")
    unanswered_seconds: float | None = None
    other_call_answered: bool | None = msgspec.field(default=None, name="overtaken")


class GatewayClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, admin_key: str) -> None:
        self._session = session
        self._url = url
        self._headers = {"authorization": f"Bearer {admin_key}", "content-type": "application/json"}

    async def open(self, settings: EpisodeSettings) -> OpenedEpisode:
        opened = await self._call("POST", "/episodes", settings, OpenedEpisode)
        return msgspec.structs.replace(opened, max_tokens=settings.max_tokens)

    async def status(self, episode_id: str) -> EpisodeState:
        return await self._call("GET", f"/episodes/{episode_id}/status", None, EpisodeState)

    async def close(self, episode_id: str) -> EpisodeState:
        return await self._call("POST", f"/episodes/{episode_id}/close", None, EpisodeState)

    async def finish(self, episode_id: str, outcome: Outcome) -> EpisodeState:
        return await self._call("POST", f"/episodes/{episode_id}/finish", outcome, EpisodeState)

    async def turn(self, episode_id: str, number: int, shape: type[T]) -> T:
        return await self._call("GET", f"/episodes/{episode_id}/turns/{number}", None, shape)

    async def _call(self, method: str, route: str, body: object, shape: type[T]) -> T:
        data = None if body is None else msgspec.json.encode(body)
        try:
            async with self._session.request(method, self._url + route, data=data, headers=self._headers) as reply:
                answer = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Fault(f"The gateway at {self._url} does not answer: {error}") from error
        if reply.status != 200:
            raise Fault(f"The gateway answered {route} with {reply.status}: {_message(answer)}")
        return msgspec.json.decode(answer, type=shape)


def _message(answer: bytes) -> str:
    try:
        return str(msgspec.json.decode(answer)["error"]["message"])
    except (msgspec.DecodeError, LookupError, TypeError):
        return answer[:500].decode(errors="replace")
