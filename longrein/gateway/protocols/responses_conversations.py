"""OpenAI's conversations: lists of items that the gateway holds, and puts before a response's own input."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from longrein.gateway.conversation_state import MAX_STATE_BYTES, ConversationState
from longrein.gateway.protocols.content import as_blocks
from longrein.gateway.protocols.fields import JsonObject, kind_of
from longrein.gateway.protocols.protocol import Recall
from longrein.gateway.request_body import decode_all, json_text
from longrein.types.errors import RequestError

_ITEM_OVERHEAD_BYTES = 200


@dataclass(kw_only=True)
class HeldConversation:
    """One conversation. Items are first prepared and then added, so a request that is refused adds none."""

    id: str
    state: ConversationState
    """The state of its episode, which it counts toward."""
    metadata: dict[str, str] = field(default_factory=dict)
    created_at: int = field(default_factory=lambda: int(time.time()))
    items: dict[str, bytes] = field(default_factory=dict)
    """The items as JSON, under their ids, in order."""
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def summary(self) -> dict[str, Any]:
        """Describe the conversation, without its items."""
        return {"id": self.id, "object": "conversation", "created_at": self.created_at, "metadata": self.metadata}

    def read(self) -> list[JsonObject]:
        """Decode all its items."""
        return decode_all(self.items.values(), JsonObject)

    def prepare(self, items: list[JsonObject]) -> dict[str, bytes]:
        """Encode items as they are held and listed, each with an id. Raise if there is no room for them."""
        prepared: dict[str, bytes] = {}
        for item in items:
            item_id = str(item.get("id") or f"item_{self.id.removeprefix('conv_')}{next(self._numbers)}")
            if item_id in self.items or item_id in prepared:
                raise RequestError(f"The item {item_id!r:.80} is in the conversation already. Send only new items.")
            prepared[item_id] = json_text({"status": "completed", **_in_full(item), "id": item_id}).encode()
        self.check_room(_size(prepared))
        return prepared

    def check_room(self, size: int) -> None:
        """Raise unless the episode has room for so many more bytes."""
        if not self.state.has_room(size):
            raise RequestError(f"An episode's conversations may hold {MAX_STATE_BYTES >> 20} MiB in all.", status=413)

    def add(self, prepared: dict[str, bytes]) -> None:
        """Add prepared items."""
        self.items |= prepared
        self.state.put(self.id, self, _size(prepared))

    def add_exchange(self, prepared: dict[str, bytes], output: list[JsonObject]) -> None:
        """Add a response's prepared input, and then its output."""
        self.add(prepared | {item["id"]: msgspec.json.encode(item) for item in output})


def find_conversation(name: str, recall: Recall) -> HeldConversation:
    """Find one of the episode's conversations, or raise a `RequestError`."""
    conversation = recall(name)
    if not isinstance(conversation, HeldConversation):
        raise RequestError(
            f"This episode has no conversation {name!r:.80}. A conversation lasts until its episode ends or the "
            "gateway restarts.",
            status=404,
            param="conversation",
        )
    return conversation


def _in_full(item: JsonObject) -> JsonObject:
    """Give a message its type and its content as blocks. A request may leave those out, and a listing does not."""
    if kind_of(item, "message") != "message":
        return item
    blocks = as_blocks(item.get("content"), "input_text")
    if item.get("role") == "assistant" and isinstance(item.get("content"), str):
        blocks = [{"type": "output_text", "text": item["content"], "annotations": []}]
    return {**item, "type": "message", "content": blocks}


def _size(prepared: dict[str, bytes]) -> int:
    return sum(len(item) + _ITEM_OVERHEAD_BYTES for item in prepared.values())
