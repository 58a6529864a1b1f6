"""How much a request may hold.

Each limit is checked before the work that it bounds, and docs/how-to/gateway.md states it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.requests import Request
from starlette.types import Message

from longrein.gateway.requests import CompletionRequest
from longrein.types.errors import RequestError
from longrein.types.messages import Conversation, ToolCall

MAX_BODY_BYTES = 64 * 2**20
MAX_VALUES = 2_000_000
"""The most JSON keys and values in a request. Each becomes a Python object of up to 200 bytes."""
MAX_EPISODE_BYTES = 2 * MAX_BODY_BYTES
"""The most bytes in all of an episode's requests that have not been answered yet."""
MAX_EPISODE_REQUESTS = 2048
MAX_REPEATED_CHARACTERS = 16 * 2**20
MAX_SCHEMA_CHARACTERS = 2**20
MAX_ALTERNATIVES = 160
"""The most top logprobs at each position, for all of a request's replies together."""
_BLOCK = 2**18


class RequestLoad:
    """The requests that one episode has under way. Without a bound, one agent could fill the gateway's memory."""

    def __init__(self) -> None:
        self._requests = 0
        self._bytes = 0

    @contextmanager
    def counting(self, request: Request) -> Iterator[Request]:
        """Yield a copy of a request to read from. It and the bytes that are read count until the block ends."""
        if self._requests >= MAX_EPISODE_REQUESTS:
            raise _busy(f"{MAX_EPISODE_REQUESTS:,} requests")
        received = 0

        async def receive() -> Message:
            nonlocal received
            message = await request.receive()
            size = len(message.get("body", b""))
            received += size
            self._bytes += size
            if size and self._bytes > MAX_EPISODE_BYTES:
                raise _busy(f"{MAX_EPISODE_BYTES >> 20} MiB of requests")
            return message

        self._requests += 1
        try:
            yield Request(request.scope, receive)
        finally:
            self._requests -= 1
            self._bytes -= received


class RepeatedText:
    """A count of the text that a request gives once and the model sees many times, as with a namespace's."""

    def __init__(self) -> None:
        self._characters = 0

    def add(self, characters: int) -> None:
        """Count more characters, and refuse the request if they pass the limit."""
        self._characters += characters
        if self._characters > MAX_REPEATED_CHARACTERS:
            raise RequestError(
                f"The request's namespaces or references to tools come to more than {MAX_REPEATED_CHARACTERS:,} "
                "characters when they are written out. Send fewer.",
                status=413,
            )


def check_request(request: CompletionRequest) -> None:
    """Limit what is paid for again in each of a request's replies."""
    if len(request.sampling.json_schema or "") > MAX_SCHEMA_CHARACTERS:
        raise RequestError(f"The response's schema has more than {MAX_SCHEMA_CHARACTERS:,} characters.", status=413)
    if request.replies * request.alternatives > MAX_ALTERNATIVES:
        raise RequestError(f"n times the number of top logprobs may be at most {MAX_ALTERNATIVES}.", param="n")


def check_size(size: int) -> None:
    """Refuse a body of too many bytes."""
    if size > MAX_BODY_BYTES:
        raise RequestError(f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less.", status=413)


def check_width(body: bytes) -> None:
    """Refuse a body with too many JSON keys and values, without parsing it."""
    if len(body) > MAX_VALUES:
        _check_count(_count_values(body), "The request")


def check_arguments(conversation: Conversation) -> None:
    """Limit the values in calls' arguments, which can come as JSON in a string and are parsed after the body."""
    parts = (part for message in conversation.messages for part in message.parts)
    arguments = [part.arguments for part in parts if isinstance(part, ToolCall)]
    if sum(map(len, arguments)) > MAX_VALUES:
        # One by one, or an unclosed string in one would hide the values in the next.
        _check_count(sum(_count_values(text.encode()) for text in arguments), "The text of the tool calls")


def _check_count(values: int, what: str) -> None:
    if values > MAX_VALUES:
        raise RequestError(f"{what} has more than {MAX_VALUES:,} JSON keys and values. Send fewer.", status=413)


def _count_values(text: bytes) -> int:
    """Count the keys and values in JSON without parsing it, by the marks that come before each, outside strings.

    An empty list or object counts twice. The count stops soon after it passes the limit.
    """
    values = 0
    in_string = False
    # An escaped backslash or quote cannot open or close a string.
    plain = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    for start in range(0, len(plain), _BLOCK):
        pieces = plain[start : start + _BLOCK].split(b'"')
        outside = b"".join(pieces[1::2] if in_string else pieces[::2])
        values += len(outside) - len(outside.translate(None, b"[{,:"))
        if values > MAX_VALUES:
            break
        if len(pieces) % 2 == 0:
            in_string = not in_string
    return values


def _busy(amount: str) -> RequestError:
    message = f"This episode has {amount} under way, which is the limit. Send this one again when some are answered."
    return RequestError(message, status=429, code="rate_limit_exceeded")
