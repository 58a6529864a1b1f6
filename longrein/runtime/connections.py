"""An HTTP connection that bounds what its client can hold: header bytes, time, and file descriptors.

uvicorn's httptools protocol has none of these bounds, and an agent can reach the gateway's socket.
"""

import asyncio
import json
import resource
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEADER_BYTES = 256 * 2**10
"""The limit on the request line and all headers together."""
PATIENCE_SECONDS = 30.0
MIN_PROGRESS_BYTES = 16 * 2**10
"""A request that is still incomplete must grow by this much in each `PATIENCE_SECONDS`."""
MAX_CONNECTIONS = 32_768
MAX_PIPELINED = 16
"""Requests that may wait on a connection behind the one that is being answered."""
_CHECKS = 6
"""Patience is counted in checks, not read from a clock, so a process that was suspended does not blame its clients."""


def connection_limit() -> int:
    """Return how many connections one server may hold.

    One from a sandbox takes two descriptors, as this process holds both ends. The rest are for the engines and files.
    """
    return min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3)


class BoundedConnection(HttpToolsProtocol):
    """One HTTP connection of a uvicorn server, with the limits above.

    A request with too many header bytes gets a 431, and one that stops growing gets a 408. When the server has more
    than `limit` connections, the one that has waited longest for its client is dropped, so a call that is being
    answered is never the one to go.
    """

    def __init__(self, *, waiting: dict["BoundedConnection", None], limit: int, **settings: Any) -> None:
        """Make a connection. All of a server's share `waiting`, which lists those that await their client, by age."""
        super().__init__(**settings)
        self._waiting_for_client = waiting
        self._limit = limit
        self._receiving = False
        self._refused = False
        self._header_bytes = 0
        self._progress_bytes = 0
        self._slow_checks = 0
        self._timer: asyncio.TimerHandle | None = None
        self._answering: RequestResponseCycle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Take the connection, and drop the longest idle one if there are now too many."""
        super().connection_made(transport)
        self._waiting_for_client[self] = None
        self._close_when_idle()
        if len(self.connections) > self._limit:
            oldest = next(iter(self._waiting_for_client))
            del self._waiting_for_client[oldest]
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        """Stop the connection's timers, and tell the request that is being answered."""
        self._waiting_for_client.pop(self, None)
        self._stop_timer()
        self._unset_keepalive_if_required()
        self.cycle = self._answering or self.cycle  # uvicorn would tell the last request, and not the one that runs.
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Parse bytes, refuse headers that are too long, and watch that a request keeps growing."""
        if self._refused:
            return
        # The parser holds a header until it is whole. Its callbacks reset this count as soon as it hands anything on.
        self._header_bytes += len(data)
        self._progress_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            message = f"The request's headers are over the limit of {MAX_HEADER_BYTES >> 10} KiB."
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)
        elif self._receiving:
            if self._timer is None:
                self._timer = self.loop.call_later(PATIENCE_SECONDS / _CHECKS, self._check_progress)
        elif self.cycle is None or self.cycle.response_complete:
            self._close_when_idle()

    def on_message_begin(self) -> None:
        """Begin a request, unless too many are queued on this connection."""
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("Too many pipelined requests.")  # The parser stops, and uvicorn closes with a 400.
        self._receiving = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        """Reset the count of header bytes."""
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        """Reset the count of header bytes, which trailers would add to."""
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        """Stop watching the request. Until it is answered, the connection is not dropped for another."""
        self._receiving = False
        self._header_bytes = 0
        self._progress_bytes = 0
        self._slow_checks = 0
        self._stop_timer()
        if not self.cycle.response_complete:
            self._waiting_for_client.pop(self, None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        """Count the connection as idle again, unless more requests are queued."""
        if not self.pipeline and not self.transport.is_closing():
            self._waiting_for_client[self] = None
        super().on_response_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def _check_progress(self) -> None:
        if self._progress_bytes >= MIN_PROGRESS_BYTES or self.flow.read_paused:
            self._progress_bytes = 0
            self._slow_checks = 0
        else:
            self._slow_checks += 1
        if self._slow_checks < _CHECKS:
            self._timer = self.loop.call_later(PATIENCE_SECONDS / _CHECKS, self._check_progress)
            return
        message = (
            f"The request is incomplete, and less than {MIN_PROGRESS_BYTES >> 10} KiB of it came in "
            f"{PATIENCE_SECONDS:g} s. Check its content-length, and send it again."
        )
        self._refuse(HTTPStatus.REQUEST_TIMEOUT, message)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        """Answer with an error, and drop what still comes.

        To close at once would reset a client that is still sending.
        """
        self._refused = True
        self._stop_timer()
        self._timer = self.loop.call_later(PATIENCE_SECONDS, self.transport.abort)
        self._waiting_for_client[self] = None
        if self.cycle is not None and not self.cycle.response_complete:
            self.cycle.disconnected = True  # Its handler ends as if the client had gone.
            self.cycle.message_event.set()
            if self.cycle.response_started:
                self.transport.abort()
        if self.transport.is_closing():
            return
        # The OpenAI, Anthropic and Gemini clients all find the message in this shape.
        error = {"type": "invalid_request_error", "code": status.value, "message": message}
        body = json.dumps({"type": "error", "error": error})
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\nconnection: close"
        self.transport.write(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        self.transport.write_eof()
        self.flow.resume_reading()

    def _close_when_idle(self) -> None:
        """Start the keep-alive timer. uvicorn does so only when a response ends, which misses a silent client."""
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
