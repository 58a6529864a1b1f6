"""Keeping the start and the end of a text that may be huge."""


class ClippedOutput:
    """The first and the last `limit` bytes of a stream, and the count of all of them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._head = b""
        self._tail = b""
        self.size = 0

    def add(self, data: bytes) -> None:
        """Take the stream's next bytes."""
        room = self._limit - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-self._limit :]
        self.size += len(data)

    def text(self) -> str:
        """Give what was kept, with a line that says how much was left out."""
        dropped = self.size - len(self._head) - len(self._tail)
        gap = b"\n[%d bytes left out]\n" % dropped if dropped else b""
        return (self._head + gap + self._tail).decode(errors="replace")
