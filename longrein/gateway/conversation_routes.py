"""The routes of OpenAI's conversations, which belong to the episode that creates them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from longrein.gateway.access import ModelAccess
from longrein.gateway.episodes import StateLookup
from longrein.gateway.http_response import json_response
from longrein.gateway.protocols.fields import JsonObject, Unused, WireObject, from_json
from longrein.gateway.protocols.responses_conversations import HeldConversation, find_conversation
from longrein.gateway.protocols.responses_items import LastingChanges, read_items
from longrein.gateway.request_body import bad_input
from longrein.types.errors import RequestError

_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]
"""A conversation's metadata, with OpenAI's limits."""


class _NewItems(WireObject):
    items: list[JsonObject] | None = None


class _ConversationUpdate(WireObject):
    metadata: _Metadata | None = None


class _NewConversation(WireObject):
    items: list[JsonObject] | None = None
    metadata: _Metadata | None = None
    safety_identifier: Unused = None


class _ItemPage(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1)] = 20
    order: Literal["asc", "desc"] = "desc"


@dataclass(frozen=True)
class ConversationRoutes:
    """The routes that create, read, change and delete conversations and their items."""

    access: ModelAccess

    def routes(self, prefix: str) -> Iterator[Route]:
        """List the routes under a prefix."""
        root = f"{prefix}/v1/conversations"
        yield Route(root, self._create, methods=["POST"])
        yield Route(root + "/{conversation}", self._conversation, methods=["GET", "POST", "DELETE"])
        yield Route(root + "/{conversation}/items", self._items, methods=["GET", "POST"])
        yield Route(root + "/{conversation}/items/{item}", self._item, methods=["GET", "DELETE"])

    async def _create(self, request: Request) -> Response:
        """Create one of OpenAI's conversations, which lasts as long as its episode."""
        episode, body = await self.access.admit(request)
        fields = from_json(body, _NewConversation)
        items = _checked(fields.items)
        episode = episode or await self.access.episodes.open_keyless()
        conversation = HeldConversation(
            id=f"conv_{episode.new_call_id()}", state=episode.conversation_state, metadata=fields.metadata or {}
        )
        prepared = conversation.prepare(items)
        episode.conversation_state.put(conversation.id, conversation, len(msgspec.json.encode(conversation.metadata)))
        conversation.add(prepared)
        return json_response(conversation.summary())

    async def _conversation(self, request: Request) -> Response:
        """Read a conversation, replace its metadata, or delete it."""
        conversation, body = await self._find(request)
        if request.method == "DELETE":
            conversation.state.put(conversation.id, None, 0)
            return json_response({"id": conversation.id, "object": "conversation.deleted", "deleted": True})
        if request.method == "POST":
            metadata = from_json(body, _ConversationUpdate).metadata or {}
            size = len(msgspec.json.encode(metadata))
            conversation.check_room(size)
            conversation.metadata = metadata
            conversation.state.put(conversation.id, conversation, size)
        return json_response(conversation.summary())

    async def _items(self, request: Request) -> Response:
        """List a conversation's items, or add some."""
        conversation, body = await self._find(request)
        if request.method == "POST":
            prepared = conversation.prepare(_checked(from_json(body, _NewItems).items))
            conversation.add(prepared)
            return _listing(conversation, list(prepared), has_more=False)
        with bad_input():
            page = msgspec.convert(dict(request.query_params), _ItemPage, strict=False)
        ids = list(conversation.items if page.order == "asc" else reversed(conversation.items))
        if page.after is not None:
            ids = ids[ids.index(_existing_item(conversation, page.after)) + 1 :]
        return _listing(conversation, ids[: page.limit], has_more=len(ids) > page.limit)

    async def _item(self, request: Request) -> Response:
        """Read or delete one item of a conversation."""
        conversation, _ = await self._find(request)
        item_id = _existing_item(conversation, request.path_params["item"])
        if request.method == "DELETE":
            del conversation.items[item_id]
            return json_response(conversation.summary())
        return json_response(msgspec.Raw(conversation.items[item_id]))

    async def _find(self, request: Request) -> tuple[HeldConversation, bytes]:
        episode, body = await self.access.admit(request)
        lookup = StateLookup(self.access.episodes, episode)
        return find_conversation(request.path_params["conversation"], lookup.recall), body


def _checked(items: list[JsonObject] | None) -> list[JsonObject]:
    """Refuse an item that cannot be read, or every later response would be refused for it."""
    list(read_items(items or [], LastingChanges(), "items"))
    return items or []


def _existing_item(conversation: HeldConversation, item_id: str) -> str:
    if item_id not in conversation.items:
        raise RequestError(f"This conversation has no item {item_id!r:.80}.", status=404)
    return item_id


def _listing(conversation: HeldConversation, ids: list[str], *, has_more: bool) -> Response:
    items = [msgspec.Raw(conversation.items[item_id]) for item_id in ids]
    first_id = ids[0] if ids else ""
    last_id = ids[-1] if ids else ""
    return json_response(
        {"object": "list", "data": items, "first_id": first_id, "last_id": last_id, "has_more": has_more}
    )
