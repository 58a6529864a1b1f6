"""What a client leaves with the gateway between calls, such as a thread or a conversation."""

from typing import Any

MAX_STATE_BYTES = 64 * 2**20
_OVERHEAD_BYTES = 500


class ConversationState:
    """One episode's state, by name.

    It is in memory alone, so it is gone after a restart, and a request that names it is told so.
    """

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._size = 0

    def get(self, name: str) -> Any:
        """Return the value under a name, or None."""
        return self._values.get(name)

    def has_room(self, size: int) -> bool:
        """Check whether so many more bytes would fit."""
        return self._size + size <= MAX_STATE_BYTES

    def put(self, name: str, value: Any, size: int) -> None:
        """Keep a value that adds `size` bytes. None are given back when a value is replaced."""
        self._values[name] = value
        self._size += size + _OVERHEAD_BYTES
