"""The routes of OpenAI's conversations, which belong to the episode that creates them."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from longrein.gateway.episodes import EpisodeRegistry, Lookup
from longrein.gateway.protocols.fields import Object, Shape, Unused, from_json
from longrein.gateway.protocols.responses_conversations import HeldConversation, find_conversation
from longrein.gateway.protocols.responses_items import Changes, read_items
from longrein.gateway.request_body import bad_input
from longrein.gateway.sessions import LiveEpisode
from longrein.types.errors import RequestError

_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]
"""With OpenAI's limits."""


class _Items(Shape):
    items: list[Object] | None = None


class _Update(Shape):
    metadata: _Metadata | None = None


class _Creation(Shape):
    items: list[Object] | None = None
    metadata: _Metadata | None = None
    safety_identifier: Unused = None


class _Page(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1)] = 20
    order: Literal["asc", "desc"] = "desc"


@dataclass(frozen=True)
class ConversationRoutes:
    episodes: EpisodeRegistry
    admit: Callable[[Request], Awaitable[tuple[LiveEpisode | None, bytes]]]
    """Checks the key, and gives its episode and the request's body."""

    def routes(self, prefix: str) -> Iterator[Route]:
        root = f"{prefix}/v1/conversations"
        yield Route(root, self._create, methods=["POST"])
        yield Route(root + "/{conversation}", self._conversation, methods=["GET", "POST", "DELETE"])
        yield Route(root + "/{conversation}/items", self._items, methods=["GET", "POST"])
        yield Route(root + "/{conversation}/items/{item}", self._item, methods=["GET", "DELETE"])

    async def _create(self, request: Request) -> Response:
        episode, body = await self.admit(request)
        given = from_json(body, _Creation)
        items = _checked(given.items)
        episode = episode or await self.episodes.open_keyless()
        conversation = HeldConversation(f"conv_{episode.new_call_id()}", episode.kept, given.metadata or {})
        prepared = conversation.prepare(items)
        episode.kept.put(conversation.id, conversation, len(msgspec.json.encode(conversation.metadata)))
        conversation.add(prepared)
        return _json(conversation.summary())

    async def _conversation(self, request: Request) -> Response:
        conversation, body = await self._find(request)
        if request.method == "DELETE":
            conversation.kept.put(conversation.id, None, 0)
            return _json({"id": conversation.id, "object": "conversation.deleted", "deleted": True})
        if request.method == "POST":
            metadata = from_json(body, _Update).metadata or {}
            conversation.check_room(size := len(msgspec.json.encode(metadata)))
            conversation.metadata = metadata
            conversation.kept.put(conversation.id, conversation, size)
        return _json(conversation.summary())

    async def _items(self, request: Request) -> Response:
        conversation, body = await self._find(request)
        if request.method == "POST":
            prepared = conversation.prepare(_checked(from_json(body, _Items).items))
            conversation.add(prepared)
            return _listing(conversation, list(prepared), has_more=False)
        with bad_input():
            page = msgspec.convert(dict(request.query_params), _Page, strict=False)
        ids = list(conversation.items if page.order == "asc" else reversed(conversation.items))
        if page.after is not None:
            ids = ids[ids.index(_held(conversation, page.after)) + 1 :]
        return _listing(conversation, ids[: page.limit], has_more=len(ids) > page.limit)

    async def _item(self, request: Request) -> Response:
        conversation, _ = await self._find(request)
        item_id = _held(conversation, request.path_params["item"])
        if request.method == "DELETE":
            del conversation.items[item_id]
            return _json(conversation.summary())
        return _json(msgspec.Raw(conversation.items[item_id]))

    async def _find(self, request: Request) -> tuple[HeldConversation, bytes]:
        episode, body = await self.admit(request)
        return find_conversation(request.path_params["conversation"], Lookup(self.episodes, episode).recall), body


def _checked(items: list[Object] | None) -> list[Object]:
    """An item that cannot be read is refused now, or every later response would be."""
    list(read_items(items or [], Changes(), "items"))
    return items or []


def _held(conversation: HeldConversation, item_id: str) -> str:
    if item_id not in conversation.items:
        raise RequestError(f"This conversation has no item {item_id!r:.80}.", status=404)
    return item_id


def _listing(conversation: HeldConversation, ids: list[str], *, has_more: bool) -> Response:
    items = [msgspec.Raw(conversation.items[item_id]) for item_id in ids]
    first_id, last_id = (ids[0], ids[-1]) if ids else ("", "")
    return _json({"object": "list", "data": items, "first_id": first_id, "last_id": last_id, "has_more": has_more})


def _json(body: Any) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")
